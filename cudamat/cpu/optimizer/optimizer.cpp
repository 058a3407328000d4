// The loops around the arithmetic in kernels/optimizer.
#include "optimizer/optimizer.hpp"

namespace {

template <int METHOD, bool HAS_PRIOR_GRADIENTS = false>
void update_span(const Rule rule, const ScheduledValues scheduled, const cpu::Parameters& state, Span span) {
  if (!HAS_PRIOR_GRADIENTS && state.prior_gradients) return update_span<METHOD, true>(rule, scheduled, state, span);
  const float* __restrict__ gradients = state.gradients + span.start;
  float* __restrict__ weights = state.weights + span.start, * __restrict__ velocities = state.velocities + span.start;
  const float* __restrict__ prior_gradients = HAS_PRIOR_GRADIENTS ? state.prior_gradients + span.start : nullptr;
  float* __restrict__ histories = METHOD == SGD ? nullptr : state.histories + span.start;
  const auto update_all = [&](const Rule rule, const ScheduledValues scheduled) {
    for (i64 i = 0; i < span.length; ++i) {
      float weight = weights[i], velocity = velocities[i], history = METHOD == SGD ? 0 : histories[i];
      update(METHOD, rule, scheduled, gradients[i], HAS_PRIOR_GRADIENTS ? prior_gradients + i : nullptr, weight,
             velocity, history);
      weights[i] = weight, velocities[i] = velocity;
      if (METHOD != SGD) histories[i] = history;
    }
  };
  // GCC vectorizes the loop only if it has no branches, so the common settings become constants.
  Rule unclipped_rule = rule;
  ScheduledValues running = scheduled;
  unclipped_rule.gradient_clip = 0, running.started = 1;
  if (!scheduled.started || rule.gradient_clip > 0) update_all(rule, scheduled);
  else update_all(unclipped_rule, running);
  if (!bounds_norm(rule, scheduled)) return;
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (i64 i = 0; i < span.length; ++i) squares += double(weights[i]) * weights[i];
  const auto scale_by = [&](auto factor) {
    for (i64 i = 0; i < span.length; ++i) weights[i] *= factor;
  };
  if (const double factor = norm_factor(rule, squares); factor != 1)
    is_in_safe_range(factor) ? scale_by(float(factor)) : scale_by(factor);
}

}  // namespace

void cpu::gradient_squares(const Span* spans, i64 count, const float* gradients, double* squares) {
  parallel_for(count, 4096, [&](i64 first, i64 last) {
    for (i64 i = first; i < last; ++i) squares[spans[i].tensor] = sum_of_squares(gradients, spans[i]);
  });
}

void cpu::lbfgs_direction(Lbfgs lbfgs, const Rule* rule, const ScheduledValues* scheduled) {
  std::vector<double> alphas(lbfgs.capacity);
  lbfgs.find_direction(*rule, *scheduled, alphas.data());
}

void cpu::rollback(Rollback state, i64 count) {
  parallel_for(count, 1024, [&](i64 first, i64 last) {
    for (i64 i = first; i < last; ++i) state.copy(i, [](i64) {});
  });
}

void cpu::shared_prior_gradient(SharedPrior prior) {
  parallel_for(prior.groups * prior.lines, 20, [&](i64 first, i64 last) {
    for (i64 task = first; task < last; ++task) prior.compute_gradient(task);
  });
}

void cpu::update_weights(const Span* spans, i64 count, const Rule* rules, const ScheduledValues* schedules,
                         Parameters state, bool looking_ahead) {
  parallel_for(count, 1024, [&](i64 first, i64 last) {
    [[maybe_unused]] const FlushDenormals flushing{};  // An inactive unit's velocity decays to denormals.
    for (const Span* span = spans + first; span < spans + last; ++span) {
      const Rule& rule = rules[span->tensor];
      const ScheduledValues& scheduled = schedules[span->tensor];
      if (scheduled.skipped) continue;
      if (looking_ahead)
        for (i64 i = span->start; i < span->start + span->length; ++i)
          look_ahead(scheduled, state.weights[i], state.velocities[i]);
      else if (rule.method == SGD) update_span<SGD>(rule, scheduled, state, *span);
      else if (rule.method == ADAGRAD) update_span<ADAGRAD>(rule, scheduled, state, *span);
      else if (rule.method == LBFGS) update_span<LBFGS>(rule, scheduled, state, *span);
      else if (rule.method == ADAM) update_span<ADAM>(rule, scheduled, state, *span);
      else update_span<RMSPROP>(rule, scheduled, state, *span);
    }
  });
}
