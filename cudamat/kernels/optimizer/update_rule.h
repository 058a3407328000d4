// The optimizers' arithmetic. The structs are mirrored in ops/optimizer.py.
#pragma once
#include "common/safe_squares.h"

enum Method { SGD, ADAGRAD, RMSPROP, ADAM, LBFGS };
enum Decay { CONSTANT_RATE, INVERSE_T, EXPONENTIAL, LINEAR_DECAY, EXPONENTIAL_STEP, COSINE_DECAY, MILESTONES };

// One tensor's settings. A limit, clip or timescale that is not positive is off.
struct Rule {
  int method, nesterov, standard_momentum, decouples_decay;
  int start_after, decay, decay_timescale, momentum_timescale, warmup_steps;
  float rate, minimum_rate, decay_factor, initial_momentum, final_momentum;
  float l2_decay, gradient_clip, norm_limit, norm_constraint, adagrad_delta, rms_factor;
  float adam_beta1, adam_beta2, adam_epsilon;
};

// What the schedules give for the current step. Every form of momentum is
//   velocity = kept * velocity + added * gradient;  weight -= by_velocity * velocity + by_gradient * gradient.
struct Pace {
  float kept, added, by_velocity, by_gradient;
  float rate, momentum, started;
  float history_scale;        // Adagrad's root of the step count, or what corrects the bias of Adam's root
  float gradient_scale_root;  // see gradient_norms.h. The scale itself may be too small for a float

  float scaled(float gradient) const { return gradient * gradient_scale_root * gradient_scale_root; }
};

// A run of one tensor's elements. Where a norm applies, it is exactly one unit's weights.
struct Span {
  i64 tensor, start, length;
};

inline double rate_at(const Rule& rule, i64 step, const int* milestones, int milestone_count) {
  constexpr double PI = 3.14159265358979323846;
  double rate = rule.rate;
  if (rule.decay_timescale > 0) {
    const double progress = double(step) / rule.decay_timescale, fall = rate - rule.minimum_rate;
    if (rule.decay == INVERSE_T) rate /= 1 + progress;
    if (rule.decay == EXPONENTIAL) rate *= exp(-progress);
    if (rule.decay == LINEAR_DECAY) rate -= fall * smaller(progress, 1.0);
    if (rule.decay == EXPONENTIAL_STEP) rate *= pow(double(rule.decay_factor), double(step / rule.decay_timescale));
    if (rule.decay == COSINE_DECAY) rate -= fall * (1 - cos(PI * smaller(progress, 1.0))) / 2;
  }
  if (rule.decay == MILESTONES)
    for (int i = 0; i < milestone_count; ++i)
      if (milestones[i] >= 0 && step >= milestones[i]) rate *= rule.decay_factor;
  rate = larger(rate, double(rule.minimum_rate));
  return step < rule.warmup_steps ? rate * (step + 1) / rule.warmup_steps : rate;
}

// Counts the step, and in `adam_steps` the gradients that Adam's means hold. A negative milestone is padding.
inline Pace next_pace(const Rule& rule, i64& steps, i64& adam_steps, const int* milestones, int milestone_count) {
  const i64 step = steps++;
  const bool started = step >= rule.start_after;
  double gap = 0;
  if (rule.momentum_timescale > 0)
    gap = (double(rule.final_momentum) - rule.initial_momentum) * exp(-double(step) / rule.momentum_timescale);
  const float rate = rate_at(rule, step, milestones, milestone_count), momentum = rule.final_momentum - gap;
  Pace pace{momentum, rate, 1, 0, rate, momentum, float(started), sqrtf(float(step) + 1), 1};
  if (rule.method == ADAM) {
    const double count = larger(adam_steps += started, i64(1));
    pace.kept = rule.adam_beta1, pace.added = 1 - rule.adam_beta1;
    pace.by_velocity = rate / (1 - pow(double(rule.adam_beta1), count));
    pace.history_scale = 1 / sqrt(1 - pow(double(rule.adam_beta2), count));
  } else if (rule.standard_momentum) {
    pace.added = 1, pace.by_velocity = rule.nesterov ? rate * momentum : rate;
    pace.by_gradient = rule.nesterov ? rate : 0;
  } else if (rule.nesterov) {
    pace.kept = 1, pace.by_velocity = 0, pace.by_gradient = rate;  // look_ahead did the rest
  }
  return pace;
}

// The original's form of Nesterov's move, made before the forward pass.
inline void look_ahead(const Pace& pace, float& weight, float& velocity) {
  velocity *= pace.momentum, weight -= velocity;
}

// The reciprocal of a tiny history would overflow, so this divides. A NaN gradient stays NaN.
inline float per_history(float gradient, float history) { return history > 0 ? gradient / history : 0 * gradient; }

// Plain SGD has no `history`. It is 0 for padding, whose gradient is 0 too. `pull` is a shared prior's, if any.
// LBFGS has put its direction in the place of the gradient.
inline void update(int method, const Rule& rule, const Pace& pace, float gradient, const float* pull, float& weight,
                   float& velocity, float& history) {
  if (method != LBFGS) gradient = pace.scaled(gradient);
  if (method == ADAGRAD) {
    history = rule.adagrad_delta + weighted_hypot(1, history - rule.adagrad_delta, 1, gradient);
    gradient = pace.history_scale * per_history(gradient, history);
  }
  if (!pace.started) return;
  if (method == LBFGS) {
    weight -= pace.rate * gradient;
    return;
  }
  if (method == ADAM && rule.decouples_decay) weight -= pace.rate * rule.l2_decay * weight;
  else gradient += rule.l2_decay * weight;
  if (pull) gradient += *pull;
  if (rule.gradient_clip > 0) gradient = larger(smaller(gradient, rule.gradient_clip), -rule.gradient_clip);
  if (method == RMSPROP) {
    history = weighted_hypot(rule.rms_factor, history, 1 - rule.rms_factor, gradient);
    gradient = per_history(gradient, history);
  }
  velocity = pace.kept * velocity + pace.added * gradient;
  if (method == ADAM) {
    history = rule.adam_beta2 * history + (1 - rule.adam_beta2) * gradient * gradient;
    weight -= pace.by_velocity * velocity / (sqrtf(history) * pace.history_scale + rule.adam_epsilon);
  } else {
    weight -= pace.by_velocity * velocity + pace.by_gradient * gradient;
  }
}

inline bool bounds_norm(const Rule& rule, const Pace& pace) {
  return pace.started && (rule.norm_limit > 0 || rule.norm_constraint > 0);
}

// What to multiply a unit's weights by, given the sum of their squares.
template <class T> inline T norm_factor(const Rule& rule, T squares) {
  const T norm = sqrt(squares);
  if (rule.norm_constraint > 0) return norm > 0 ? rule.norm_constraint / norm : 1;
  return norm > rule.norm_limit ? rule.norm_limit / norm : 1;
}
