// A thread per tensor: this step's rate and momentum. Counts the step.
#include "optimizer/update_rule.h"

extern "C" __global__ void advance_schedules(const Rule* rules, i64 tensors, const int* milestones, i64 milestone_count,
                                             i64* steps, i64* adam_steps, ScheduledValues* schedules) {
  const int tensor = blockIdx.x * blockDim.x + threadIdx.x;
  if (tensor >= tensors) return;
  const Rule rule = rules[tensor];
  schedules[tensor] =
      advance_schedule(rule, steps[tensor], adam_steps[tensor], milestones + tensor * milestone_count, milestone_count);
}
