// Scales whole gradients by their norms. The contract is in ops/gradient_norms.py.
#pragma once
#include "common/thread_group.h"
#include "optimizer/update_rule.h"

inline double squares_of(const float* gradients, Span span) {
  const Crew crew;
  double sum = 0;
  for (i64 i = span.start + crew.rank; i < span.start + span.length; i += crew.size)
    sum += double(gradients[i]) * gradients[i];
  return crew.sum(sum);
}

struct GradientNorms {
  i64 tensors;
  const i64* bounds;  // a tensor's `squares` lie between two of these
  const double* squares;
  const double* settings;  // each tensor's wanted norm and its limit; then the limit of all together
  Pace* paces;

  void settle() const {
    const Crew crew;
    const auto within = [](double limit, double norm) { return limit > 0 && norm > limit ? limit / norm : 1; };
    double all = 0;
    for (i64 tensor = crew.rank; tensor < tensors; tensor += crew.size) {
      double sum = 0;
      for (i64 i = bounds[tensor]; i < bounds[tensor + 1]; ++i) sum += squares[i];
      const double wanted = settings[2 * tensor], norm = sqrt(sum);
      double scale = wanted > 0 ? wanted / larger(norm, 1e-12) : 1;
      scale *= within(settings[2 * tensor + 1], scale * norm);
      paces[tensor].gradient_scale_root = sqrt(scale), all += scale * scale * sum;
    }
    const float root = sqrt(within(settings[2 * tensors], sqrt(crew.sum(all))));
    for (i64 tensor = crew.rank; tensor < tensors; tensor += crew.size) paces[tensor].gradient_scale_root *= root;
  }
};
