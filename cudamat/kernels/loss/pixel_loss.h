// The softmax, cross-entropy and gradient of one pixel, and the totals of a sample's pixels. See ops/pixel_loss.py.
#pragma once
#include "common/portable.h"

// The columns of the totals, and of the sums of each part of a sample. The first four are those of losses.h. For the
// IoU, each class's intersection follows them, and then each class's union.
enum PixelColumn { LOSS_COLUMN, CORRECT_COLUMN, FINITE_COLUMN, COUNTED_COLUMN, FIRST_CLASS_COLUMN };

struct PixelLossConfig {
  int classes;
  float gradient_scale, smoothing;
  const float* class_weights;  // It may be null.
};

struct PixelScore {
  bool counts;  // A pixel whose label is not a class is ignored.
  int label, predicted;
  float loss;
};

// Scores a pixel, whose classes the threads of `lanes` split among them. `for_each_class(visit)` calls visit(c, value)
// for this thread's classes, in ascending order. Each value is a logit, and is replaced by its gradient.
template <class Lanes, class ForEachClass>
inline PixelScore score_pixel(PixelLossConfig config, float target, Lanes lanes, ForEachClass for_each_class) {
  const bool counts = target >= 0 && target < config.classes;
  const int label = counts ? int(target) : 0;
  const auto weighted_target = [&](int c) {
    const float probability = (c == label ? 1 - config.smoothing : 0) + config.smoothing / config.classes;
    return config.class_weights ? probability * config.class_weights[c] : probability;
  };
  float own_top = -MAX_FLOAT;
  int argmax = config.classes - 1;  // The first maximum wins ties.
  for_each_class([&](int c, float& value) {
    if (value > own_top) own_top = value, argmax = c;
  });
  const float top = lanes.max(own_top);
  argmax = lanes.min(own_top == top ? argmax : config.classes - 1);

  float normalizer = 0, mass = 0, expected_logit = 0;
  for_each_class([&](int c, float& value) {
    const float t = weighted_target(c);
    mass += t, expected_logit += t == 0 ? 0 : t * (value - top);
    normalizer += value = expf(value - top);
  });
  normalizer = lanes.sum(normalizer), mass = lanes.sum(mass), expected_logit = lanes.sum(expected_logit);
  const float scale = mass / normalizer;
  for_each_class(
      [&](int c, float& value) { value = counts ? config.gradient_scale * (value * scale - weighted_target(c)) : 0; });
  return {counts, label, argmax, mass * logf(normalizer) - expected_logit};
}

// Calls increment(column) for each intersection and union that a counted pixel belongs to.
template <class Increment> inline void count_overlap(PixelScore score, int classes, Increment increment) {
  const int unions = FIRST_CLASS_COLUMN + classes;
  increment(unions + score.label);
  increment((score.predicted == score.label ? int(FIRST_CLASS_COLUMN) : unions) + score.predicted);
}

// Adds a column of a sample's `count` parts to its totals. The loss's column also updates FINITE_COLUMN.
inline void add_parts(const float* parts, int count, int columns, int column, double* totals) {
  if (column == FINITE_COLUMN) return;
  double sum = 0;
  for (int part = 0; part < count; ++part) sum += parts[part * columns + column];
  const double total = totals[column] += sum;
  if (column == LOSS_COLUMN) totals[FINITE_COLUMN] += total - total == 0;
}
