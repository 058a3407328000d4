// Scales whole gradients by their norms, and finds overflows. The contract is in ops/gradient_norms.py.
#pragma once
#include "optimizer/loss_scale.h"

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
  LossScale loss_scale;

  void compute_scales() const {
    const ThreadGroup group;
    const auto within = [](double limit, double norm) { return limit > 0 && norm > limit ? limit / norm : 1; };
    const double inverse = loss_scale.scale ? 1.0 / *loss_scale.scale : 1;
    double all = 0;
    for (i64 tensor = group.rank; tensor < tensors; tensor += group.size) {
      double sum = 0;
      for (i64 i = bounds[tensor]; i < bounds[tensor + 1]; ++i) sum += squares[i];
      sum *= inverse * inverse;
      const double target_norm = settings[2 * tensor], norm = sqrt(sum);
      double scale = target_norm > 0 ? target_norm / larger(norm, 1e-12) : 1;
      scale *= within(settings[2 * tensor + 1], scale * norm);
      schedules[tensor].gradient_scale_root = sqrt(scale), all += scale * scale * sum;
    }
    all = group.sum(all);  // No sum of finite floats' squares overflows a double.
    const float root = sqrt(within(settings[2 * tensors], sqrt(all)));
    const bool skips = loss_scale.scale && all - all != 0;
    for (i64 tensor = group.rank; tensor < tensors; tensor += group.size) {
      ScheduledValues& scheduled = schedules[tensor];
      scheduled.gradient_scale_root *= root, scheduled.inverse_loss_scale = inverse, scheduled.skipped = skips;
    }
    if (loss_scale.scale && group.rank == 0) loss_scale.advance(!skips);
  }
};
