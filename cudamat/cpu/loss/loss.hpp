// Losses and metrics. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "common/images.hpp"
#include "common/parallel.hpp"
#include "loss/losses.h"

namespace cpu {

void score(Images x, const float* targets, float* y, float* gradient, double* totals, LossConfig scoring,
           const float* weights, int weight_count, const Mix* mix);

}  // namespace cpu
