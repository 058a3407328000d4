// Batches, losses and the optimizer. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "crop.h"
#include "images.hpp"
#include "losses.h"
#include "parallel.hpp"
#include "update_rule.h"

namespace cpu {

struct Rows {
  const void* data;
  bool are_bytes, per_channel;
  const float *mean, *deviation;
};
struct Parameters {
  const float* gradients;
  float *weights, *velocities, *histories;
};
void gather_batch(Rows rows, const int* order, Cropping cropping, u64 key, u64 step, const Output& out);
void score(Images x, const float* targets, float* y, float* gradient, double* totals, Scoring scoring);
void update_weights(const Span* spans, i64 count, const Rule* rules, const Pace* paces, Parameters state,
                    bool looking_ahead);

}  // namespace cpu
