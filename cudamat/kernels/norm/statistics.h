// The statistics by which layer norm, its variants and group norm normalize a set of values.
#pragma once
#include "common/safe_squares.h"

// Describes z = (x - mean) * inverse_std. The mean is kept as one of the values plus an offset, so that a large mean
// costs no accuracy.
struct alignas(16) NormStatistics {
  float pivot, offset, inverse_std;
  float coupling;  // The derivative of inverse_std by a value is -coupling * z * inverse_std^2.

  float centered(float x) const { return (x - pivot) - offset; }
  float normalized(float x) const { return centered(x) * inverse_std; }

  // Returns dx. `mean` is that of dz, or 0 if the norm does not center, and `weighted_sum` is the sum of dz * z.
  float input_gradient(float z, float dz, float mean, float weighted_sum) const {
    return (dz - mean - z * (weighted_sum * coupling)) * inverse_std;
  }
};

enum PixelNorm { LAYER_NORM, RMS_NORM, UNIT_NORM };  // As in convnet/ir/ops/layer_norm.py.

// Returns the statistics of a pixel whose first value is `first`. sum_of(term) adds term(x) over its channels.
template <class Sum> NormStatistics pixel_statistics(int kind, int channels, float epsilon, float first, Sum sum_of) {
  NormStatistics own = {0, 0, 0, 1.f / channels};
  if (kind == LAYER_NORM) {
    own.pivot = first;
    own.offset = sum_of([=](float x) { return x - first; }) / channels;
  }
  const float squares = sum_of([=](float x) { return own.centered(x) * own.centered(x); });
  if (kind != UNIT_NORM) {
    own.inverse_std = 1 / sqrtf(squares / channels + epsilon);
    return own;
  }
  // A second sum, in units in which the squares neither overflow nor underflow, gives the norm of any finite values.
  const float unit = is_in_safe_range(squares) ? 1 : squares < 1 ? 0x1p88f : 0x1p-80f;
  const float norm = sqrtf(sum_of([=](float x) { return (x * unit) * (x * unit); }));
  const bool is_clamped = norm / unit < epsilon;
  return {0, 0, is_clamped ? 1 / epsilon : unit / norm, is_clamped ? 0.f : 1.f};
}
