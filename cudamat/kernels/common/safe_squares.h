// Range-safe sums of squares. The square of a float overflows from about 2e19 and underflows below about 1e-19,
// although the square root of the sum does not.
#pragma once
#include "common/portable.h"

// Returns whether a float32 factor, or a sum of squares or products, has neither overflowed nor lost bits to underflow.
inline bool is_in_safe_range(float sum) { return fabsf(sum) >= 0x1p-100f && fabsf(sum) <= MAX_FLOAT; }

inline float power_of_two(int exponent) {
  const int bits = (127 + exponent) << 23;
  float result;
  memcpy(&result, &bits, sizeof(result));
  return result;
}

// Returns sqrt(a * x^2 + b * y^2), for weights from 0 to 1. It has no branch, so that the CPU's loops stay vectorized.
inline float weighted_hypot(float a, float x, float b, float y) {
  const float plain = a * x * x + b * y * y;
  const int shift = (-int(plain < 0x1p-100f) & 88) | (-int(plain > MAX_FLOAT) & -65);
  const float scale = power_of_two(shift);
  return sqrtf(a * scale * x * scale * x + b * scale * y * scale * y) * power_of_two(-shift);
}
