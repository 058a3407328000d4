// Runs one optimizer step for many tensors, with one block per span, and writes the next step's 16-bit weights.
// Constants: THREADS, LOOK_AHEAD, HAS_HISTORY, HAS_PRIOR_GRADIENTS, MAY_SKIP, and Rounded, which is float if there is
// no 16-bit copy.
#include "optimizer/update_rule.h"

extern "C" __global__ __launch_bounds__(THREADS) void update_weights(
    const Span* spans, const Rule* rules, const ScheduledValues* schedules, const float* __restrict__ gradients,
    float* __restrict__ weights, float* __restrict__ velocities, float* __restrict__ histories,
    Rounded* __restrict__ rounded, const float* __restrict__ prior_gradients) {
  const Span span = spans[blockIdx.x];
  const Rule rule = rules[span.tensor];
  const ScheduledValues scheduled = schedules[span.tensor];
  if (MAY_SKIP && scheduled.skipped) return;
  const int method = HAS_HISTORY ? rule.method : SGD;
  const i64 first = span.start + 4 * threadIdx.x, end = span.start + span.length;
  const auto write_weights = [&](i64 at, const float (&values)[4]) {
    store(weights + at, values);
    if constexpr (!is_same<Rounded, float>) store(rounded + at, values);
  };
  float squares = 0;
#pragma unroll 2
  for (i64 at = first; at < end; at += 4 * THREADS) {
    const auto old_weights = load<4>(weights + at), old_velocities = load<4>(velocities + at);
    const auto gradient = LOOK_AHEAD ? Vector<float, 4>{} : load<4>(gradients + at);
    const auto old_histories = method == SGD ? Vector<float, 4>{} : load<4>(histories + at);
    float weight[4], velocity[4], history[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weight[i] = old_weights[i];
      velocity[i] = old_velocities[i];
      history[i] = old_histories[i];
      const float* prior_gradient = HAS_PRIOR_GRADIENTS ? prior_gradients + at + i : nullptr;
      if constexpr (LOOK_AHEAD) look_ahead(scheduled, weight[i], velocity[i]);
      else update(method, rule, scheduled, gradient[i], prior_gradient, weight[i], velocity[i], history[i]);
      squares += weight[i] * weight[i];
    }
    write_weights(at, weight);
    store(velocities + at, velocity);
    if (method != SGD) store(histories + at, history);
  }
  if (LOOK_AHEAD || !bounds_norm(rule, scheduled)) return;
  const auto add = [](auto a, auto b) { return a + b; };
  squares = block_reduce<THREADS>(squares, add);
  float factor = norm_factor(rule, squares), again = 1;
  if (!is_in_safe_range(squares) || !is_in_safe_range(factor)) {
    double exact = 0;
#pragma unroll 1
    for (i64 at = first; at < end; at += 4 * THREADS) {
      const auto own = load<4>(weights + at);
      for (int i = 0; i < 4; ++i) exact += double(own[i]) * own[i];
    }
    // The factor may be beyond a float's range, so its square root is applied twice.
    factor = again = sqrt(norm_factor(rule, block_reduce<THREADS>(exact, add)));
  }
  if (factor == 1) return;
  for (i64 at = first; at < end; at += 4 * THREADS) {
    const auto unscaled = load<4>(weights + at);
    const auto scaled = [&](int i) { return unscaled[i] * factor * again; };
    write_weights(at, {scaled(0), scaled(1), scaled(2), scaled(3)});
  }
}
