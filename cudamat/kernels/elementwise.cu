// A thread per four elements of a matrix whose size is known only at run time. Constants: FORMULA and SPREAD.
#include "formulas.h"

inline float operand(const Elementwise& op, i64 at) {
  if constexpr (SPREAD == SCALAR) return op.scalar;
  if constexpr (SPREAD == MATRIX) return op.v[at];
  const i64 column = op.size >> 32 ? at / op.rows : u32(at) / u32(op.rows);
  return op.v[SPREAD == ROW ? column : at - column * op.rows];
}

extern "C" __global__ void elementwise(const Elementwise op) {
  const i64 first = 4 * (i64(blockIdx.x) * blockDim.x + threadIdx.x);
  const bool aligned = (u64(op.x) | u64(op.out) | (SPREAD == MATRIX ? u64(op.v) : 0)) % 16 == 0;
  if (!aligned || first + 4 > op.size) {
    for (i64 at = first; at < smaller(first + 4, op.size); ++at) {
      const float result = apply_formula(FORMULA, op.x[at], operand(op, at), op.a);
      op.out[at] = op.keep == 0 ? result : result + op.keep * op.out[at];
    }
    return;
  }
  const auto x = load<4>(op.x + first);
  Vector<float, 4> v, old;
  if constexpr (SPREAD == MATRIX) v = load<4>(op.v + first);
  if (op.keep != 0) old = load<4>(op.out + first);
  float results[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    results[i] = apply_formula(FORMULA, x[i], SPREAD == MATRIX ? v[i] : operand(op, first + i), op.a);
    if (op.keep != 0) results[i] += op.keep * old[i];
  }
  store(op.out + first, results);
}
