// Sums over a window of channels, at a cost that does not depend on its size.
#pragma once
#include "common/portable.h"

// Writes the sums of channels [first, first + size). Channel j sums [j - before, j - before + size), or its block. A
// sliding sum is a suffix of one chunk plus a prefix of the next (van Herk, 1992). Nothing is subtracted, so a large
// value cannot spoil the sums of later windows. `slot` maps a channel to its index in both arrays.
template <class Slot>
inline void window_sums(const float* __restrict__ values, float* __restrict__ sums, int channels, int size, int before,
                        bool blocked, int first, Slot slot) {
  const int start = blocked ? first : first - before;
  const auto value = [&](int channel) { return u32(channel) < u32(channels) ? values[slot(channel)] : 0.f; };
  float suffix = 0, prefix = 0;
#pragma unroll 8
  for (int i = size - 1; i >= 0; --i) {
    suffix += value(start + i);
    if (!blocked && first + i < channels) sums[slot(first + i)] = suffix;
  }
#pragma unroll 8
  for (int i = 0; i < size; ++i) {
    if (first + i < channels) sums[slot(first + i)] = blocked ? suffix : sums[slot(first + i)] + prefix;
    if (!blocked) prefix += value(start + size + i);
  }
}

// Returns base^-power, with a fast path for the common power of 0.75.
inline float inverse_power(float base, float power) {
  if (power != 0.75f) return powf(base, -power);
#ifdef __CUDACC_RTC__
  const float root = rsqrtf(base);
  return root * root * rsqrtf(root);
#else
  const float root = 1 / sqrtf(base);
  return root * sqrtf(root);
#endif
}
