// The optimizer. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "common/images.hpp"
#include "common/parallel.hpp"
#include "optimizer/gradient_norms.h"
#include "optimizer/lbfgs.h"
#include "optimizer/shared_prior.h"

namespace cpu {

struct Parameters {
  const float *gradients, *prior_gradients;
  float *weights, *velocities, *histories;
};

void gradient_squares(const Span* spans, i64 count, const float* gradients, double* squares);
void lbfgs_direction(Lbfgs lbfgs, const Rule* rule, const ScheduledValues* scheduled);
void rollback(Rollback state, i64 count);
void shared_prior_gradient(SharedPrior prior);
void update_weights(const Span* spans, i64 count, const Rule* rules, const ScheduledValues* schedules, Parameters state,
                    bool looking_ahead);

}  // namespace cpu
