// A thread per tensor: this step's rate and momentum. Counts the step.
#include "update_rule.h"

extern "C" __global__ void advance_schedules(const Rule* rules, i64 tensors, i64* steps, Pace* paces) {
  const int tensor = blockIdx.x * blockDim.x + threadIdx.x;
  if (tensor < tensors) paces[tensor] = pace_at(rules[tensor], steps[tensor]++);
}
