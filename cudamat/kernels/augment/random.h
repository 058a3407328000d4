// Distributions for augmentation.
#pragma once
#include "common/philox.h"

// Returns a uniform whole number from 0 to count - 1.
inline int below(int count, u32 bits) { return u64(bits) * count >> 32; }

inline float standard_normal(RandomBits bits) {
  return sqrtf(-2 * logf(uniform(bits.word[0]))) * cosf(6.283185307f * uniform(bits.word[1]));
}

// Returns the logarithm of a Gamma(alpha) number, which for a small alpha would itself underflow. It is Marsaglia and
// Tsang's (2000) method for alpha + 1, which accepts 95% of its attempts or more, times a uniform number ^ (1 / alpha).
inline float log_of_gamma(float alpha, u64 key, u64 step, u32 stream) {
  constexpr int MAX_ATTEMPTS = 16;
  const float mode = alpha + 2.f / 3, spread = 1 / sqrtf(9 * mode);
  for (int attempt = 0; attempt < MAX_ATTEMPTS; ++attempt) {
    const RandomBits bits = philox(key, step, u64(stream) << 32 | attempt);
    const float z = standard_normal(bits), root = 1 + spread * z, cube = root * root * root;
    if (root > 0 && logf(uniform(bits.word[2])) < 0.5f * z * z + mode * (1 - cube + logf(cube)))
      return logf(mode * cube) + logf(uniform(bits.word[3])) / alpha;
  }
  return logf(mode);
}

// Returns a Beta(alpha, alpha) number. It uses the counters from 2^32 on.
inline float symmetric_beta(float alpha, u64 key, u64 step) {
  return sigmoid(log_of_gamma(alpha, key, step, 1) - log_of_gamma(alpha, key, step, 2));
}
