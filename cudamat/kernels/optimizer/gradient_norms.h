// Scales whole gradients by their norms. The contract is in ops/gradient_norms.py.
#pragma once
#include "common/thread_group.h"
#include "optimizer/update_rule.h"

inline double sum_of_squares(const float* gradients, Span span) {
  const ThreadGroup group;
  double sum = 0;
  for (i64 i = span.start + group.rank; i < span.start + span.length; i += group.size)
    sum += double(gradients[i]) * gradients[i];
  return group.sum(sum);
}

struct GradientNorms {
  i64 tensors;
  const i64* bounds;  // Tensor t owns `squares` from bounds[t] to before bounds[t + 1].
  const double* squares;
  const double* settings;  // each tensor's target norm and limit, and then the limit of the global norm
  ScheduledValues* schedules;

  void compute_scales() const {
    const ThreadGroup group;
    const auto within = [](double limit, double norm) { return limit > 0 && norm > limit ? limit / norm : 1; };
    double all = 0;
    for (i64 tensor = group.rank; tensor < tensors; tensor += group.size) {
      double sum = 0;
      for (i64 i = bounds[tensor]; i < bounds[tensor + 1]; ++i) sum += squares[i];
      const double target_norm = settings[2 * tensor], norm = sqrt(sum);
      double scale = target_norm > 0 ? target_norm / larger(norm, 1e-12) : 1;
      scale *= within(settings[2 * tensor + 1], scale * norm);
      schedules[tensor].gradient_scale_root = sqrt(scale), all += scale * scale * sum;
    }
    const float root = sqrt(within(settings[2 * tensors], sqrt(group.sum(all))));
    for (i64 tensor = group.rank; tensor < tensors; tensor += group.size) schedules[tensor].gradient_scale_root *= root;
  }
};
