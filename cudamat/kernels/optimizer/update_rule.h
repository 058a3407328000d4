// The optimizers' arithmetic. The structs are mirrored in ops/optimizer.py.
#pragma once
#include "common/safe_squares.h"

enum Method { SGD, ADAGRAD, RMSPROP, ADAM, LBFGS };
enum Decay { NO_DECAY, INVERSE_T, EXPONENTIAL, LINEAR_DECAY, EXPONENTIAL_STEP, COSINE_DECAY, MILESTONES };

// One tensor's settings. A limit, clip or timescale that is not positive is disabled.
struct Rule {
  int method, nesterov, standard_momentum, decouples_decay;
  int start_after, decay, decay_timescale, momentum_timescale, warmup_steps;
  float learning_rate, min_learning_rate, decay_factor, initial_momentum, final_momentum;
  float l2_decay, gradient_clip, norm_limit, norm_constraint, adagrad_delta, rms_factor;
  float adam_beta1, adam_beta2, adam_epsilon;
};

// The schedules' values for the current step. Every form of momentum is
//   velocity = velocity_decay * velocity + gradient_weight * gradient
//   weight -= velocity_step * velocity + gradient_step * gradient
struct ScheduledValues {
  float velocity_decay, gradient_weight, velocity_step, gradient_step;
  float learning_rate, momentum, started;
  float history_scale;        // Adagrad's square root of the step count, or Adam's second-moment bias correction
  float gradient_scale_root;  // See gradient_norms.h. The scale itself may be too small for a float.
  float inverse_loss_scale = 1, skipped = 0;  // See loss_scale.h.

  float scaled(float gradient) const {
    return gradient * inverse_loss_scale * gradient_scale_root * gradient_scale_root;
  }
};

// A range of one tensor's elements. If a norm limit or constraint applies, it is exactly one unit's weights.
struct Span {
  i64 tensor, start, length;
};

inline double learning_rate_at(const Rule& rule, i64 step, const int* milestones, int milestone_count) {
  constexpr double PI = 3.14159265358979323846;
  double learning_rate = rule.learning_rate;
  if (rule.decay_timescale > 0) {
    const double progress = double(step) / rule.decay_timescale, fall = learning_rate - rule.min_learning_rate;
    if (rule.decay == INVERSE_T) learning_rate /= 1 + progress;
    if (rule.decay == EXPONENTIAL) learning_rate *= exp(-progress);
    if (rule.decay == LINEAR_DECAY) learning_rate -= fall * smaller(progress, 1.0);
    if (rule.decay == EXPONENTIAL_STEP)
      learning_rate *= pow(double(rule.decay_factor), double(step / rule.decay_timescale));
    if (rule.decay == COSINE_DECAY) learning_rate -= fall * (1 - cos(PI * smaller(progress, 1.0))) / 2;
  }
  if (rule.decay == MILESTONES)
    for (int i = 0; i < milestone_count; ++i)
      if (milestones[i] >= 0 && step >= milestones[i]) learning_rate *= rule.decay_factor;
  learning_rate = larger(learning_rate, double(rule.min_learning_rate));
  return step < rule.warmup_steps ? learning_rate * (step + 1) / rule.warmup_steps : learning_rate;
}

// Returns this step's values. Increments `steps`, and `adam_steps`, which counts the gradients in Adam's moments. A
// negative milestone is padding.
inline ScheduledValues advance_schedule(const Rule& rule, i64& steps, i64& adam_steps, const int* milestones,
                                        int milestone_count) {
  const i64 step = steps++;
  const bool started = step >= rule.start_after;
  double gap = 0;
  if (rule.momentum_timescale > 0)
    gap = (double(rule.final_momentum) - rule.initial_momentum) * exp(-double(step) / rule.momentum_timescale);
  const float learning_rate = learning_rate_at(rule, step, milestones, milestone_count),
              momentum = rule.final_momentum - gap;
  ScheduledValues scheduled{momentum,       learning_rate,          1, 0, learning_rate, momentum,
                            float(started), sqrtf(float(step) + 1), 1};
  if (rule.method == ADAM) {
    const double count = larger(adam_steps += started, i64(1));
    scheduled.velocity_decay = rule.adam_beta1, scheduled.gradient_weight = 1 - rule.adam_beta1;
    scheduled.velocity_step = learning_rate / (1 - pow(double(rule.adam_beta1), count));
    scheduled.history_scale = 1 / sqrt(1 - pow(double(rule.adam_beta2), count));
  } else if (rule.standard_momentum) {
    scheduled.gradient_weight = 1, scheduled.velocity_step = rule.nesterov ? learning_rate * momentum : learning_rate;
    scheduled.gradient_step = rule.nesterov ? learning_rate : 0;
  } else if (rule.nesterov) {
    // look_ahead did the rest.
    scheduled.velocity_decay = 1;
    scheduled.velocity_step = 0;
    scheduled.gradient_step = learning_rate;
  }
  return scheduled;
}

// Makes Toronto ConvNet's form of the Nesterov step, which comes before the forward pass.
inline void look_ahead(const ScheduledValues& scheduled, float& weight, float& velocity) {
  velocity *= scheduled.momentum, weight -= velocity;
}

// The reciprocal of a tiny history would overflow, so this divides. A NaN gradient stays NaN.
inline float divide_by_history(float gradient, float history) {
  return history > 0 ? gradient / history : 0 * gradient;
}

// Updates one weight. Plain SGD has no `history`. For padding, the history and the gradient are both 0.
// `prior_gradient` is null without a shared prior. For L-BFGS, `gradient` is already the direction.
inline void update(int method, const Rule& rule, const ScheduledValues& scheduled, float gradient,
                   const float* prior_gradient, float& weight, float& velocity, float& history) {
  if (method != LBFGS) gradient = scheduled.scaled(gradient);
  if (method == ADAGRAD) {
    history = rule.adagrad_delta + weighted_hypot(1, history - rule.adagrad_delta, 1, gradient);
    gradient = scheduled.history_scale * divide_by_history(gradient, history);
  }
  if (!scheduled.started) return;
  if (method == LBFGS) {
    weight -= scheduled.learning_rate * gradient;
    return;
  }
  if (method == ADAM && rule.decouples_decay) weight -= scheduled.learning_rate * rule.l2_decay * weight;
  else gradient += rule.l2_decay * weight;
  if (prior_gradient) gradient += *prior_gradient;
  if (rule.gradient_clip > 0) gradient = larger(smaller(gradient, rule.gradient_clip), -rule.gradient_clip);
  if (method == RMSPROP) {
    history = weighted_hypot(rule.rms_factor, history, 1 - rule.rms_factor, gradient);
    gradient = divide_by_history(gradient, history);
  }
  velocity = scheduled.velocity_decay * velocity + scheduled.gradient_weight * gradient;
  if (method == ADAM) {
    history = rule.adam_beta2 * history + (1 - rule.adam_beta2) * gradient * gradient;
    weight -= scheduled.velocity_step * velocity / (sqrtf(history) * scheduled.history_scale + rule.adam_epsilon);
  } else {
    weight -= scheduled.velocity_step * velocity + scheduled.gradient_step * gradient;
  }
}

inline bool bounds_norm(const Rule& rule, const ScheduledValues& scheduled) {
  return scheduled.started && (rule.norm_limit > 0 || rule.norm_constraint > 0);
}

// Returns the factor for a unit's weights, given the sum of their squares.
template <class T> inline T norm_factor(const Rule& rule, T squares) {
  const T norm = sqrt(squares);
  if (rule.norm_constraint > 0) return norm > 0 ? rule.norm_constraint / norm : 1;
  return norm > rule.norm_limit ? rule.norm_limit / norm : 1;
}
