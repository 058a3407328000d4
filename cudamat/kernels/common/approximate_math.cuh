// The functions under the common activations, at a few instructions each. Their errors are far below the rounding of a
// 16-bit result, so epilogues use them for those.
#pragma once

constexpr float LOG2_E = 1.44269504f;

struct ApproximateMath {
  static float exp(float x) { return exp2(LOG2_E * x); }

  static float logistic(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + exp(-x)));
    return result;
  }

  // The tail beyond |x| is 2 to the power of a polynomial, which falls without bound. The fit is off by 1e-6 at most,
  // and by 1.5e-4 of the tail up to |x| = 5.5.
  static float normal_cdf(float x) {
    const float t = fabsf(x);
    const float high = -0.000873247463f + t * (5.34840993e-5f + t * -1.39622237e-6f);
    const float middle = -0.458723539f + t * (-0.0536308493f + t * (0.00831337035f + t * high));
    const float tail = exp2(-1 + t * (-1.15117411f + t * middle));
    return x < 0 ? tail : 1 - tail;
  }

  static float exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
};
