// Applies a formula to a matrix of run-time size, with one thread per four elements. Constants: FORMULA and SPREAD.
#include "matrix/formulas.h"

// Loads elements [first, first + count), in one instruction if possible.
inline void read(const float* from, i64 first, int count, float (&values)[4]) {
  if (count == 4 && u64(from) % 16 == 0) {
    const auto vector = load<4>(from + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = vector[i];
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = i < count ? from[first + i] : 0;
  }
}

inline void read_operand(const Elementwise& op, i64 first, int count, float (&v)[4]) {
  if constexpr (SPREAD == MATRIX) {
    read(op.v, first, count, v);
  } else if constexpr (SPREAD == UNIFORM || SPREAD == NORMAL) {
    draw_four(SPREAD == NORMAL, op.random.bits(first / 4), v);
  } else {
    i64 column = op.size >> 32 ? first / op.rows : u32(first) / u32(op.rows), row = first - column * op.rows;
    if (SPREAD == COLUMN && row + 4 <= op.rows) return read(op.v + row, 0, 4, v);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      v[i] = SPREAD == SCALAR || i >= count ? op.scalar : op.v[SPREAD == ROW ? column : row];
      if (++row == op.rows) row = 0, ++column;
    }
  }
}

extern "C" __global__ __launch_bounds__(256) void elementwise(const Elementwise op) {
  const i64 first = 4 * (i64(blockIdx.x) * blockDim.x + threadIdx.x);
  if (first >= op.size) return;
  const int count = smaller(op.size - first, 4ll);
  float x[4] = {}, v[4], old[4], results[4];
  if constexpr (FORMULA != ASSIGN) read(op.x, first, count, x);
  read_operand(op, first, count, v);
  if (op.keep != 0) read(op.out, first, count, old);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    results[i] = apply_formula(FORMULA, x[i], v[i], op.coefficients);
    if (op.keep != 0) results[i] += op.keep * old[i];
  }
  if (count == 4 && u64(op.out) % 16 == 0) return store(op.out + first, results);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (i < count) op.out[first + i] = results[i];
}
