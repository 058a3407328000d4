// Column-major matrices. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "formulas.h"
#include "parallel.hpp"
#include "reductions.h"

namespace cpu {

void elementwise(int formula, int spread, const Elementwise& op);
void reduce(int reducer, const Reduction& op);
void random_fill(bool normal, float* out, i64 size, u64 seed, u64 draw);
void copy_block(const float* from, i64 from_pitch, float* to, i64 to_pitch, i64 rows, i64 columns, bool transpose);
void gemm(bool transpose_a, bool transpose_b, i64 m, i64 n, i64 k, float alpha, const float* a, i64 lda, const float* b,
          i64 ldb, float beta, float* c);

}  // namespace cpu
