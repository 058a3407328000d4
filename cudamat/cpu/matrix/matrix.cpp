// The elementwise loops, copies and GEMMs of CUDAMatrix.
#include "matrix/matrix.hpp"

#include <string.h>

#include "common/dispatch.hpp"
#include "matrix/vector_formulas.hpp"

namespace {

// Each operand is either `out` itself or disjoint from it, so iterations are independent.
template <int FORMULA> void apply_to_run(const Elementwise op, i64 first, i64 length, const float* v, float scalar) {
  const float* x = op.x + first;
  float* out = op.out + first;
  if constexpr (has_vector_formula(FORMULA)) {
    if (op.keep == 0) return apply_vector_formula(FORMULA, {x, v, out, length, scalar, op.coefficients});
  }
  const auto result = [&](i64 i, float value) { return apply_formula(FORMULA, x[i], value, op.coefficients); };
  if (op.keep != 0) {
    for (i64 i = 0; i < length; ++i) out[i] = result(i, v ? v[i] : scalar) + op.keep * out[i];
  } else if (v) {
#pragma omp simd
    for (i64 i = 0; i < length; ++i) out[i] = result(i, v[i]);
  } else {
#pragma omp simd
    for (i64 i = 0; i < length; ++i) out[i] = result(i, scalar);
  }
}

constexpr i64 DRAWN_AT_ONCE = 1024;

FOR_EACH_INSTRUCTION_SET void draw_run(bool normal, Random random, i64 first, i64 length, float (*numbers)[4]) {
  for (i64 i = 0; i < ceil_div(length, 4ll); ++i) draw_four(normal, random.bits(first / 4 + i), numbers[i]);
}

template <int FORMULA>
FOR_EACH_INSTRUCTION_SET void apply_to_range(const Elementwise& op, int spread, i64 at, i64 last) {
  const bool is_random = spread == UNIFORM || spread == NORMAL;
  const i64 rows = is_random ? DRAWN_AT_ONCE : spread == SCALAR || spread == MATRIX ? op.size : op.rows;
  float drawn[DRAWN_AT_ONCE / 4][4];
  for (i64 column = at / rows; at < last; at = ++column * rows) {
    const i64 top = column * rows, end = smaller(top + rows, last);
    if (is_random) draw_run(spread == NORMAL, op.random, top, end - top, drawn);
    const float* v = is_random ? &drawn[0][0] : spread == MATRIX || spread == COLUMN ? op.v : nullptr;
    apply_to_run<FORMULA>(op, at, end - at, v ? v + (at - top) : nullptr, spread == ROW ? op.v[column] : op.scalar);
  }
}

}  // namespace

void cpu::elementwise(int formula, int spread, const Elementwise& op) {
  void (*apply)(const Elementwise&, int, i64, i64) = nullptr;
  with_constant<FORMULA_COUNT>(formula, [&](auto chosen) { apply = apply_to_range<decltype(chosen)::value>; });
  const i64 cost = formula >= POWER || spread >= UNIFORM ? 16 : 1;
  parallel_for(op.size, cost, [&](i64 first, i64 last) { apply(op, spread, first, last); });
}

void cpu::copy_block(const Block& op) {
  const float* from = op.source;
  float* to = op.to;
  const i64 from_pitch = op.source_pitch, to_pitch = op.to_pitch, rows = op.rows, columns = op.columns;
  constexpr i64 STRIP = 16;
  parallel_for(ceil_div(columns, STRIP), STRIP * rows, [&](i64 first, i64 last) {
    for (i64 left = first * STRIP; left < last * STRIP; left += STRIP) {
      const i64 right = smaller(left + STRIP, columns);
      if (op.transpose) {
        for (i64 i = 0; i < rows; ++i)
          for (i64 j = left; j < right; ++j) to[i * to_pitch + j] = from[j * from_pitch + i];
      } else {
        for (i64 j = left; j < right; ++j) memmove(to + j * to_pitch, from + j * from_pitch, rows * sizeof(float));
      }
    }
  });
}

// A column-major GEMM is the row-major GEMM of the transposes, in the other order.
void cpu::gemm(const Gemm& op) {
  const auto multiply_tile = [&](i64 which, i64 row, i64 rows, i64 column, i64 columns) {
    const MatrixView a{op.a + which * op.a_step, op.a_pitch, bool(op.transpose_a)};
    const MatrixView b{op.b + which * op.b_step, op.b_pitch, bool(op.transpose_b)};
    matmul(b.from(row, 0), a.from(0, column), op.c + which * op.c_step + row * op.c_pitch + column, op.c_pitch, rows,
           columns, op.k, op.alpha, op.beta);
  };
  if (op.count == 1) return for_each_tile(op.n, op.m, op.k, op.n, [&](auto... tile) { multiply_tile(0, tile...); });
  parallel_for(op.count, op.m * op.n * (op.k / 16 + 1), [&](i64 first, i64 last) {
    for (i64 which = first; which < last; ++which) multiply_tile(which, 0, op.n, 0, op.m);
  });
}
