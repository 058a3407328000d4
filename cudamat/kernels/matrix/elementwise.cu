// Applies a formula to a matrix of run-time size, with one thread per four elements. Constants: FORMULA and SPREAD.
#include "matrix/operands.cuh"

extern "C" __global__ __launch_bounds__(256) void elementwise(const Elementwise op) {
  const i64 first = 4 * (i64(blockIdx.x) * blockDim.x + threadIdx.x);
  if (first >= op.size) return;
  const int count = smaller(op.size - first, 4ll);
  float x[4] = {}, v[4], old[4], results[4];
  if constexpr (FORMULA != ASSIGN) read(op.x, first, count, x);
  read_operand<SPREAD>(op, first, count, v);
  if (op.keep != 0) read(op.out, first, count, old);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    results[i] = apply_formula(FORMULA, x[i], v[i], op.coefficients);
    if (op.keep != 0) results[i] = fmaf(op.keep, old[i], results[i]);
  }
  if (count == 4 && u64(op.out) % 16 == 0) return store(op.out + first, results);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (i < count) op.out[first + i] = results[i];
}
