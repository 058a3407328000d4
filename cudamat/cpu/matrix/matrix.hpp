// Column-major matrices. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "common/parallel.hpp"
#include "matrix/blocks.h"
#include "matrix/formulas.h"
#include "matrix/reductions.h"
#include "norm/local_norm.h"

namespace cpu {

void elementwise(int formula, int spread, const Elementwise& op);
void reduce(int reducer, const Reduction& op);
void softmax(const float* x, float* out, i64 samples, i64 classes, bool samples_are_rows);
void copy_block(const Block& op);
void gemm(const Gemm& op);
void local_norm(const LocalNorm& op);

}  // namespace cpu
