// Computes this step's learning rate and momentum, and counts the step, with one thread per tensor.
#include "optimizer/update_rule.h"

extern "C" __global__ void advance_schedules(const Rule* rules, i64 tensors, const int* milestones, i64 milestone_count,
                                             i64* steps, i64* adam_steps, ScheduledValues* schedules) {
  const int tensor = blockIdx.x * blockDim.x + threadIdx.x;
  if (tensor >= tensors) return;
  const Rule rule = rules[tensor];
  schedules[tensor] =
      advance_schedule(rule, steps[tensor], adam_steps[tensor], milestones + tensor * milestone_count, milestone_count);
}
