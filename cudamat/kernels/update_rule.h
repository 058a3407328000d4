// The optimizers' arithmetic. The structs are mirrored in ops/optimizer.py.
#pragma once
#include "portable.h"

enum Method { SGD, ADAGRAD, RMSPROP };
enum Decay { CONSTANT_RATE, INVERSE_T, EXPONENTIAL, LINEAR_DECAY, EXPONENTIAL_STEP };

// One tensor's settings. A limit, clip or timescale that is not positive is off.
struct Rule {
  int method, nesterov, start_after, decay, decay_timescale, momentum_timescale;
  float rate, minimum_rate, decay_factor, initial_momentum, final_momentum;
  float l2_decay, gradient_clip, norm_limit, norm_constraint, adagrad_delta, rms_factor;
};

// What the schedules give for the current step.
struct Pace { float rate, momentum, step, started; };

// A run of one tensor's elements. Where a norm applies, it is exactly one unit's weights.
struct Span { i64 tensor, start, length; };

inline Pace pace_at(const Rule& rule, i64 step) {
  double rate = rule.rate, momentum = rule.final_momentum;
  if (rule.decay_timescale > 0) {
    const double progress = double(step) / rule.decay_timescale;
    if (rule.decay == INVERSE_T) rate /= 1 + progress;
    if (rule.decay == EXPONENTIAL) rate *= exp(-progress);
    if (rule.decay == LINEAR_DECAY) rate += (rule.minimum_rate - rate) * smaller(progress, 1.0);
    if (rule.decay == EXPONENTIAL_STEP) rate *= pow(double(rule.decay_factor), double(step / rule.decay_timescale));
  }
  if (rule.momentum_timescale > 0)
    momentum -= (momentum - rule.initial_momentum) * exp(-double(step) / rule.momentum_timescale);
  return {larger(float(rate), rule.minimum_rate), float(momentum), float(step), float(step >= rule.start_after)};
}

// Nesterov's move, made before the forward pass.
inline void look_ahead(const Pace& pace, float& weight, float& velocity) {
  velocity *= pace.momentum, weight -= velocity;
}

// `history` matters to Adagrad and RMSProp only. It is 0 for padding, whose gradient is 0 too.
inline void update(int method, const Rule& rule, const Pace& pace, float gradient, float& weight, float& velocity,
                   float& history) {
  if (method == ADAGRAD) {
    const float gathered = history - rule.adagrad_delta;
    history = rule.adagrad_delta + sqrtf(gathered * gathered + gradient * gradient);
    gradient *= history > 0 ? sqrtf(pace.step + 1) / history : 0;
  }
  if (!pace.started) return;
  gradient += rule.l2_decay * weight;
  if (rule.gradient_clip > 0) gradient = larger(smaller(gradient, rule.gradient_clip), -rule.gradient_clip);
  if (method == RMSPROP) {
    history = sqrtf(rule.rms_factor * history * history + (1 - rule.rms_factor) * gradient * gradient);
    gradient *= history > 0 ? 1 / history : 0;
  }
  const float change = pace.rate * gradient;
  velocity = (rule.nesterov ? velocity : pace.momentum * velocity) + change;
  weight -= rule.nesterov ? change : velocity;
}

inline bool bounds_norm(const Rule& rule, const Pace& pace) {
  return pace.started && (rule.norm_limit > 0 || rule.norm_constraint > 0);
}

// What to multiply a unit's weights by, given the sum of their squares.
inline float norm_factor(const Rule& rule, float squares) {
  const float norm = sqrtf(squares);
  if (rule.norm_constraint > 0) return norm > 0 ? rule.norm_constraint / norm : 1;
  return norm > rule.norm_limit ? rule.norm_limit / norm : 1;
}
