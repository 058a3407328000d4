// The losses and metrics of one sample. The threads of a cooperative group split the sample's units.
#pragma once
#include "augment/mix.h"
#include "common/thread_group.h"

enum Loss {  // Mirrors ops/losses.py.
  SQUARED_ERROR,
  LINEAR_ERROR,
  CROSS_ENTROPY_MULTINOMIAL,
  CROSS_ENTROPY_BINARY,
  CROSS_ENTROPY_DISTRIBUTED,
  CLASSIFICATION_MULTINOMIAL,
  CLASSIFICATION_BINARY,
  HINGE_LINEAR,
  HINGE_QUADRATIC,
  NO_LOSS = -1
};

constexpr float LOG_FLOOR = 1e-10f;

// Returns the term of one unit with output y and target t. A class label counts as a one-hot target. `weight` is that
// of the unit's class.
inline float loss_term(int loss, float y, float t, float weight) {
  switch (loss) {
    case SQUARED_ERROR: return 0.5f * (y - t) * (y - t);
    case LINEAR_ERROR: return y - t;
    case CROSS_ENTROPY_MULTINOMIAL:
    case CROSS_ENTROPY_DISTRIBUTED: return t == 0 ? 0 : -t * weight * logf(y + LOG_FLOOR);
    case CROSS_ENTROPY_BINARY:
      return t < 0 ? 0
                   : -t * weight * logf(larger(y, 0.f) + LOG_FLOOR) - (1 - t) * logf(larger(1 - y, 0.f) + LOG_FLOOR);
    case CLASSIFICATION_BINARY: return t >= 0 && (y >= 0.5f) == (t >= 0.5f);
    default: return 0;
  }
}

// Returns the gradient with respect to the unit's pre-activation, whichever activation it has.
inline float loss_gradient(int loss, float y, float t) {
  if (loss == CLASSIFICATION_MULTINOMIAL || loss == CLASSIFICATION_BINARY) return 0;
  if (loss == LINEAR_ERROR) return 1;
  return loss == CROSS_ENTROPY_BINARY && t < 0 ? 0 : y - t;
}

struct LossConfig {
  int units;
  bool softmax, labeled;  // A labeled sample has one target: the index of its class.
  int loss, metric;
  float gradient_scale, smoothing;
  int top_k;
  float margin;
  bool mixed, weighted;
};

// Holds a sample's targets. If it is mixed, `main` has those of the sample that makes up at least half of it.
template <class Row> struct MixedTargets {
  Row main, other;
  float main_fraction = 1;

  // `row_of(sample)` returns a sample's own targets. `mix` may be null.
  template <class RowOf>
  MixedTargets(RowOf row_of, int sample, int samples, const Mix* mix) : main(row_of(sample)), other(main) {
    if (!mix) return;
    const int partner = partner_of(sample, samples);
    const bool is_main = mix->kept >= 0.5f;
    main = row_of(is_main ? sample : partner), other = row_of(is_main ? partner : sample);
    main_fraction = is_main ? mix->kept : 1 - mix->kept;
  }

  // Returns a unit's target. A binary unit is ignored, as a negative target says, if either sample ignores it.
  float at(int unit, const LossConfig& config, int label) const {
    const float first = config.labeled ? float(unit == label) : main[unit];
    if (!config.mixed || main_fraction == 1) return first;
    const float second = config.labeled ? float(unit == int(other[0])) : other[unit];
    const bool is_binary = config.loss == CROSS_ENTROPY_BINARY || config.loss == CLASSIFICATION_BINARY;
    if (is_binary && (first < 0 || second < 0)) return -1;
    return first + (1 - main_fraction) * (second - first);
  }
};

inline bool is_cross_entropy(int loss) {
  return loss == CROSS_ENTROPY_MULTINOMIAL || loss == CROSS_ENTROPY_DISTRIBUTED;
}

inline bool is_hinge(int loss) { return loss == HINGE_LINEAR || loss == HINGE_QUADRATIC; }

// The accumulators: the loss, the metric, the steps while the loss was still finite, and the samples counted.
constexpr int TOTALS = 4;

// The sums of the terms of the loss and the metric over some units, and how many of those have a target.
struct UnitSums {
  float loss, metric, counted;
};

// Adds one sample. `is_right` says whether its label is among the most likely classes.
inline void add_to_totals(int loss, int metric, UnitSums sums, bool is_right, double* totals) {
  const auto value = [&](int kind, float sum) {
    if (kind == CLASSIFICATION_MULTINOMIAL) return float(is_right);
    return kind == CLASSIFICATION_BINARY ? sum / larger(sums.counted, 1.f) : sum;
  };
  const double total = totals[0] += value(loss, sums.loss);
  totals[1] += value(metric, sums.metric);
  totals[2] += total - total == 0;
  totals[3] += 1;
}

// Adds one sample to `totals`. `input(unit)` reads the sample, and `emit(unit, output, gradient)` takes the results.
// `weight_of(unit)` is called only if the loss is weighted, which only a cross-entropy may be. Without a softmax or a
// label, the units may be only a part of the sample. Their sums then go to `part` instead.
template <class Input, class Row, class Weight, class Emit>
inline void sample_loss(LossConfig config, Input input, MixedTargets<Row> targets, Weight weight_of, Emit emit,
                        double* totals, UnitSums* part = nullptr) {
  const ThreadGroup group;
  float top = -MAX_FLOAT, normalizer = 1;
  int argmax = config.units;  // The first maximum wins ties.
  if (config.softmax || config.labeled) {
    float own_top = -MAX_FLOAT;
    for (int unit = group.rank; unit < config.units; unit += group.size)
      if (const float x = input(unit); x > own_top) own_top = x, argmax = unit;
    top = group.max(own_top);
    argmax = group.min(own_top == top ? argmax : config.units);
  }
  if (config.softmax) {
    float sum = 0;
    for (int unit = group.rank; unit < config.units; unit += group.size) sum += expf(input(unit) - top);
    normalizer = 1 / group.sum(sum);
  }
  const bool scored = config.loss != NO_LOSS;
  const int label = scored && config.labeled ? int(targets.main[0]) : -1;
  if (scored && config.labeled && label < 0) {  // This frame is beyond the end of its sequence.
    for (int unit = group.rank; unit < config.units; unit += group.size) emit(unit, 0, 0);
    if (group.rank == 0) totals[2] += totals[0] - totals[0] == 0;
    return;
  }
  const bool smooths = config.smoothing > 0, ranks = config.top_k > 1,
             hinges = is_hinge(config.loss) || is_hinge(config.metric);
  const float log_normalizer = smooths ? logf(normalizer) : 0, label_input = ranks || hinges ? input(label) : 0;
  const auto excess = [&](int c) { return c == label ? 0 : larger(config.margin + input(c) - label_input, 0.f); };
  const auto hinge_slope = [&](int unit) {
    return config.loss == HINGE_LINEAR ? float(excess(unit) > 0) : excess(unit);
  };
  float others_slope = 0;
  if (is_hinge(config.loss)) {
    for (int unit = group.rank; unit < config.units; unit += group.size) others_slope += hinge_slope(unit);
    others_slope = group.sum(others_slope);
  }
  const auto smoothed = [&](float t) { return (1 - config.smoothing) * t + config.smoothing / config.units; };
  float weighted_targets = 0;
  if (config.weighted && is_cross_entropy(config.loss)) {
    for (int unit = group.rank; unit < config.units; unit += group.size)
      weighted_targets += weight_of(unit) * smoothed(targets.at(unit, config, label));
    weighted_targets = group.sum(weighted_targets);
  }
  float loss = 0, metric = 0, counted = 0, ahead_of_label = 0;
  for (int unit = group.rank; unit < config.units; unit += group.size) {
    const float x = input(unit), y = config.softmax ? expf(x - top) * normalizer : x;
    const float t = scored ? targets.at(unit, config, label) : float(unit == label), smooth_t = smoothed(t);
    const float weight = config.weighted ? weight_of(unit) : 1;
    const auto term = [&](int kind) {
      if (is_hinge(kind)) return kind == HINGE_LINEAR ? excess(unit) : 0.5f * excess(unit) * excess(unit);
      // Label smoothing weights the least likely classes too, so LOG_FLOOR would distort the loss.
      if (smooths && is_cross_entropy(kind)) return -smooth_t * weight * (x - top + log_normalizer);
      return loss_term(kind, y, t, weight);
    };
    const float target = smooths && is_cross_entropy(config.loss) ? smooth_t : t;
    if (is_hinge(config.loss))
      emit(unit, y, config.gradient_scale * (unit == label ? -others_slope : hinge_slope(unit)));
    else if (!config.weighted) emit(unit, y, config.gradient_scale * loss_gradient(config.loss, y, target));
    else if (is_cross_entropy(config.loss))
      emit(unit, y, config.gradient_scale * (weighted_targets * y - weight * target));
    else emit(unit, y, t < 0 ? 0 : config.gradient_scale * ((1 - t) * y - weight * t * (1 - y)));
    loss += term(config.loss);
    metric += term(config.metric);
    counted += t >= 0;
    if (ranks) ahead_of_label += unit < label ? !(x < label_input) : unit > label && !(x <= label_input);
  }
  if (!scored) return;
  loss = group.sum(loss), metric = group.sum(metric);
  if (config.loss == CLASSIFICATION_BINARY || config.metric == CLASSIFICATION_BINARY) counted = group.sum(counted);
  if (ranks) ahead_of_label = group.sum(ahead_of_label);
  const bool is_right = ranks ? ahead_of_label < config.top_k : argmax == label;
  if (group.rank == 0 && part) *part = {loss, metric, counted};
  else if (group.rank == 0) add_to_totals(config.loss, config.metric, {loss, metric, counted}, is_right, totals);
}
