// Runs several small elementwise ops in one launch, with one thread per element. ops/elementwise_batch.pyx ensures that
// no thread reads what another writes.
#include "matrix/formulas.h"

inline float operand(const Elementwise& op, int spread, u32 at) {
  if (spread == SCALAR) return op.scalar;
  if (spread < UNIFORM) return op.v[spread == MATRIX ? at : spread == COLUMN ? at % u32(op.rows) : at / u32(op.rows)];
  float drawn[4];
  draw_four(spread == NORMAL, op.random.bits(at / 4), drawn);
  return at & 2 ? (at & 1 ? drawn[3] : drawn[2]) : at & 1 ? drawn[1] : drawn[0];
}

extern "C" __global__ __launch_bounds__(256) void elementwise_batch(const __grid_constant__ Batch batch) {
  const u32 at = blockIdx.x * blockDim.x + threadIdx.x;
#pragma unroll 1
  for (int i = 0; i < batch.count; ++i) {
    const Elementwise& op = batch.ops[i];
    if (at >= op.size) continue;
    const float x = op.x[at], v = operand(op, batch.spreads[i], at);
    const float result = apply_formula(batch.formulas[i], x, v, op.coefficients);
    op.out[at] = op.keep == 0 ? result : fmaf(op.keep, op.out[at], result);
  }
}
