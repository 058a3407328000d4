// Computes a shared prior's gradient, with one thread per group of each line.
#include "optimizer/shared_prior.h"

extern "C" __global__ void shared_prior_gradient(const SharedPrior prior) {
  const i64 task = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (task < prior.groups * prior.lines) prior.compute_gradient(task);
}
