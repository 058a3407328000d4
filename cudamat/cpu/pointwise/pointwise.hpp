// Ops that compute each result from the same pixel of their operands. Each function has the contract of its op in
// cudamat/ops.
#pragma once
#include "common/images.hpp"
#include "common/parallel.hpp"
#include "pointwise/gaussian_dropout.h"

namespace cpu {

void pointwise(const float* x, const Output& out);
void gaussian_dropout(GaussianDropout dropout, const float* x, const float* dy, const Output& out);

}  // namespace cpu
