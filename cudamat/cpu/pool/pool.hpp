// Max and average pooling. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "common/images.hpp"
#include "common/parallel.hpp"

namespace cpu {

void pool_forward(Images x, const Output& y, Window window, int kind);
void pool_backward(Images dy, const float* x, const float* y, const Output& dx, Window window, int kind);

}  // namespace cpu
