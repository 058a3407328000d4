// Batches, losses and the optimizer. Each function has the contract of its op in cudamat/ops.
#pragma once
#include <algorithm>

#include "data/boxes.h"
#include "optimizer/gradient_norms.h"
#include "common/images.hpp"
#include "optimizer/lbfgs.h"
#include "loss/losses.h"
#include "common/parallel.hpp"
#include "optimizer/shared_prior.h"

namespace cpu {

struct Rows {
  const void* data;
  bool are_bytes, per_channel;
  const float *mean, *deviation, *noise;
  int noisy_colours;
};
struct Parameters {
  const float *gradients, *pulls;
  float *weights, *velocities, *histories;
};
void gather_batch(Rows rows, const int* order, Cropping cropping, u64 key, u64 step, int first_case, const Output& out);
void one_hot(const float* indices, const Output& out);
void gradient_squares(const Span* spans, i64 count, const float* gradients, double* squares);
void box_targets(const float* boxes, int count, const int* order, Cropping cropping, u64 key, u64 step,
                 int first_case, FieldsOfView fields, Images out);
void score(Images x, const float* targets, float* y, float* gradient, double* totals, Scoring scoring);
void lbfgs_direction(Lbfgs lbfgs, const Rule* rule, const Pace* pace);
void pull_together(SharedPrior prior);
void update_weights(const Span* spans, i64 count, const Rule* rules, const Pace* paces, Parameters state,
                    bool looking_ahead);

}  // namespace cpu
