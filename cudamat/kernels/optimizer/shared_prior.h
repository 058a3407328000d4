// The term that a shared prior adds to a tensor's gradient. The layout is described in ops/shared_prior.py.
#pragma once
#include "common/portable.h"

struct SharedPrior {
  i64 groups, lines, line_stride;
  const i64 *bounds, *members;  // A group's members lie between two bounds, and are offsets within a line.
  const float *weights, *decay_and_cost;
  float* prior_gradients;

  // Writes the gradient of one group of one line. Consecutive tasks are adjacent in memory.
  void compute_gradient(i64 task) const {
    const i64 group = line_stride == 1 ? task / lines : task % groups;
    const i64 line = (line_stride == 1 ? task % lines : task / groups) * line_stride;
    const i64 first = bounds[group], end = bounds[group + 1];
    const float decay = decay_and_cost[0], cost = decay_and_cost[1];
    float sum = 0;
    for (i64 i = first; i < end; ++i) sum += weights[line + members[i]];
    const float center = sum / (end - first + cost / decay);
    for (i64 i = first; i < end; ++i)
      prior_gradients[line + members[i]] = decay * (weights[line + members[i]] - center);
  }
};
