// Elementary functions without calls or branches, so that the compiler vectorizes the loops that use them.
#pragma once
#include "common/safe_squares.h"

struct VectorMath {
  // Computes 2^n * exp(r), with a whole n and |r| <= ln(2) / 2. It overflows, underflows and keeps a NaN as expf does.
  static float exp(float x) {
    constexpr float ROUNDER = 0x1.8p23f;  // A sum with it has the nearest integer in its low bits.
    constexpr float LOG2_E = 1.44269504f, LN2_HIGH = 0x1.62ep-1f, LN2_LOW = 3.19461849e-5f;
    x = smaller(larger(x, -105.f), 89.f);
    const float shifted = x * LOG2_E + ROUNDER, whole = shifted - ROUNDER, r = x - whole * LN2_HIGH - whole * LN2_LOW;
    const float series = polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
    u32 bits;
    memcpy(&bits, &shifted, sizeof bits);
    const int n = smaller(int((bits + 160) % 512) - 160, 160);  // The bound only matters for the bits of a NaN.
    return series * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
  }

  static float logistic(float x) { return 1 / (1 + exp(-x)); }

  // The tail beyond |x| is exp(-x^2 / 2) * t * p(t), with t = 1 / (1 + |x| / 4). The polynomial is a least-squares fit,
  // with a relative error of 1.4e-7 wherever the tail is not 0 in float32.
  static float normal_cdf(float x) {
    const float t = 1 / (1 + 0.25f * fabsf(x));
    const float p = polynomial(t - 0.5f, 0.188821301f, 0.303948373f, 0.387133539f, 0.373037636f, 0.241773933f,
                               0.0603514723f, -0.0587662682f, -0.0494130701f, 0.0252940729f);
    const float tail = exp(-0.5f * x * x) * t * p;
    return x < 0 ? tail : 1 - tail;
  }

 private:
  template <class... Higher> static float polynomial(float x, float constant, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) return constant;
    else return constant + x * polynomial(x, higher...);
  }
};
