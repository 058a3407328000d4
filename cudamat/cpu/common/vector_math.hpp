// Elementary functions without calls or branches, so that the compiler vectorizes the loops that use them.
#pragma once
#include "common/safe_squares.h"

struct VectorMath {
  // It overflows, underflows and keeps a NaN as expf does.
  static float exp(float x) {
    const auto [series, biased, r] = reduced(smaller(larger(x, -105.f), 89.f));
    const int n = smaller(int((biased + 33) % 512) - 160, 160);  // The bound only matters for the bits of a NaN.
    return series * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
  }

  // It is faster than `exp`, but gives 0 for a result below 2^-126.5 and infinity for one above 2^127.5.
  static float narrow_exp(float x) {
    const auto [series, biased, r] = reduced(smaller(larger(x, narrow_range[0]), narrow_range[1]));
    const u32 bits = biased << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return series * power;
  }

  static float logistic(float x) { return 1 / (1 + narrow_exp(-x)); }

  // The tail beyond |x| is exp(-x^2 / 2) * t * p(t), with t = 1 / (1 + |x| / 4). The polynomial is a least-squares fit,
  // with a relative error of 1.4e-7 wherever the tail is a normal float32.
  static float normal_cdf(float x) {
    const float t = 1 / (1 + 0.25f * fabsf(x));
    const float p = polynomial(t - 0.5f, 0.188821301f, 0.303948373f, 0.387133539f, 0.373037636f, 0.241773933f,
                               0.0603514723f, -0.0587662682f, -0.0494130701f, 0.0252940729f);
    const float tail = narrow_exp(-0.5f * x * x) * t * p;
    return x < 0 ? tail : 1 - tail;
  }

 protected:
  static constexpr float LN2_HIGH = 0x1.62ep-1f, LN2_LOW = 3.19461849e-5f;

  // These are variables, because GCC turns a clamp to constants into slower comparisons and blends.
  static inline float narrow_range[2] = {-88, 89};

  // Describes exp(x) = 2^n * exp(r), with a whole n and |r| <= ln(2) / 2.
  struct Reduced {
    float series;  // exp(r)
    u32 biased;    // Its low bits are n + 127.
    float r;
  };

  static Reduced reduced(float x) {
    constexpr float ROUNDER = 0x1.8p23f + 127;  // A sum with it is rounded to an integer.
    constexpr float LOG2_E = 1.44269504f;
    const float shifted = x * LOG2_E + ROUNDER, whole = shifted - ROUNDER, r = x - whole * LN2_HIGH - whole * LN2_LOW;
    u32 bits;
    memcpy(&bits, &shifted, sizeof bits);
    return {polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040), bits, r};
  }

  template <class Real, class... Higher> static Real polynomial(Real x, Real constant, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) return constant;
    else return constant + x * polynomial(x, higher...);
  }
};
