// A shared prior, with a thread for each group of each line.
#include "shared_prior.h"

extern "C" __global__ void pull_together(const SharedPrior prior) {
  const i64 task = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (task < prior.groups * prior.lines) prior.pull(task);
}
