// The loops of CUDAMatrix.
#include <utility>

#include "matrix.hpp"

#include <string.h>

#include "philox.h"

namespace {

// Calls body(constant) with the compile-time constant that equals `value`, so that each gets a loop of its own.
template <int... ALL, class Body> void with_constant(std::integer_sequence<int, ALL...>, int value, Body body) {
  ((value == ALL ? body(std::integral_constant<int, ALL>()) : void()), ...);
}

// Operands are `out` itself or apart from it, so iterations are independent.
template <int FORMULA> void apply_to_run(const Elementwise op, i64 first, i64 length, const float* v, float scalar) {
  const float* x = op.x + first;
  float* out = op.out + first;
  if (op.keep != 0) {
    for (i64 i = 0; i < length; ++i) out[i] = apply_formula(FORMULA, x[i], v ? v[i] : scalar, op.a) + op.keep * out[i];
  } else if (v) {
#pragma omp simd
    for (i64 i = 0; i < length; ++i) out[i] = apply_formula(FORMULA, x[i], v[i], op.a);
  } else {
#pragma omp simd
    for (i64 i = 0; i < length; ++i) out[i] = apply_formula(FORMULA, x[i], scalar, op.a);
  }
}

template <class Result> void reduce_runs(const Reduction& op, i64 first, i64 last) {
  for (i64 j = first; j < last; ++j) {
    Result result;
    if constexpr (Result::IS_SUM) {
      double sum = 0;
#pragma omp simd reduction(+ : sum)
      for (i64 i = 0; i < op.length; ++i) sum += Result::term(op, j * op.across + i);
      result.take(sum, 0);
    } else {
      for (i64 i = 0; i < op.length; ++i) result.take(Result::term(op, j * op.across + i), i);
    }
    result.finish(op, j);
  }
}

template <class Result> void reduce_side_by_side(const Reduction& op, i64 first, i64 last) {
  constexpr i64 WIDTH = 512;
  for (i64 start = first; start < last; start += WIDTH) {
    Result results[WIDTH];
    const i64 width = smaller(WIDTH, last - start);
    for (i64 i = 0; i < op.length; ++i)
      for (i64 j = 0; j < width; ++j) results[j].take(Result::term(op, start + j + i * op.along), i);
    for (i64 j = 0; j < width; ++j) results[j].finish(op, start + j);
  }
}

}  // namespace

void cpu::elementwise(int formula, int spread, const Elementwise& op) {
  with_constant(std::make_integer_sequence<int, FORMULA_COUNT>(), formula, [&](auto chosen) {
    const i64 cost = formula == POWER || formula >= EXP ? 16 : 1;
    const i64 rows = spread == SCALAR || spread == MATRIX ? op.size : op.rows;
    parallel_for(op.size, cost, [&](i64 first, i64 last) {
      for (i64 at = first, column = first / rows; at < last; at = ++column * rows) {
        const float* v = spread == MATRIX || spread == COLUMN ? op.v + (at - column * rows) : nullptr;
        const float scalar = spread == ROW ? op.v[column] : op.scalar;
        apply_to_run<decltype(chosen)::value>(op, at, smaller((column + 1) * rows, last) - at, v, scalar);
      }
    });
  });
}

void cpu::reduce(int reducer, const Reduction& op) {
  with_constant(std::make_integer_sequence<int, REDUCER_COUNT>(), reducer, [&](auto chosen) {
    using Result = Partial<decltype(chosen)::value, double>;
    parallel_for(op.count, op.length, [&](i64 first, i64 last) {
      if (op.along == 1) reduce_runs<Result>(op, first, last);
      else reduce_side_by_side<Result>(op, first, last);
    });
  });
}

void cpu::random_fill(bool normal, float* out, i64 size, u64 seed, u64 draw) {
  parallel_for(ceil_div(size, 4ll), 64, [&](i64 first, i64 last) {
    for (i64 group = first; group < last; ++group) {
      float numbers[4];
      draw_four(normal, philox(seed, draw, group), numbers);
      for (int i = 0; i < 4 && 4 * group + i < size; ++i) out[4 * group + i] = numbers[i];
    }
  });
}

void cpu::copy_block(const float* from, i64 from_pitch, float* to, i64 to_pitch, i64 rows, i64 columns,
                     bool transpose) {
  constexpr i64 STRIP = 16;
  parallel_for(ceil_div(columns, STRIP), STRIP * rows, [&](i64 first, i64 last) {
    for (i64 left = first * STRIP; left < last * STRIP; left += STRIP) {
      const i64 right = smaller(left + STRIP, columns);
      if (transpose) {
        for (i64 i = 0; i < rows; ++i)
          for (i64 j = left; j < right; ++j) to[i * to_pitch + j] = from[j * from_pitch + i];
      } else {
        for (i64 j = left; j < right; ++j) memmove(to + j * to_pitch, from + j * from_pitch, rows * sizeof(float));
      }
    }
  });
}

// A column-major product is the row-major product of the transposes, in the other order.
void cpu::gemm(bool transpose_a, bool transpose_b, i64 m, i64 n, i64 k, float alpha, const float* a, i64 lda,
               const float* b, i64 ldb, float beta, float* c) {
  for_each_tile(n, m, k, n, [&](i64 row, i64 rows, i64 column, i64 columns) {
    multiply(Factor{b, ldb, transpose_b}.from(row, 0), Factor{a, lda, transpose_a}.from(0, column),
             c + row * m + column, m, rows, columns, k, alpha, beta);
  });
}
