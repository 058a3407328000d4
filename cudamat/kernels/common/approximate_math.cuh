// The functions under the common activations, at a few instructions each. Their errors are far below the rounding of a
// 16-bit result, so epilogues use them for those.
#pragma once
#include "common/activation.h"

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

// In bfloat16, SiLU takes one special-function instruction instead of two. Measured on Hopper, its absolute error is
// under 1e-4, and exceeds the result's rounding only below an input of -6, where the result is under 0.015.
struct Bfloat16Math : ApproximateMath {};
template <> inline float silu<Bfloat16Math>(float x) {
  float tangent;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(0.5f * x));
  return fmaf(0.5f * x, tangent, 0.5f * x);
}

template <class Result>
using MathFor = typename Choice<is_same<Result, bf16>, Bfloat16Math,
                                typename Choice<is_same<Result, f16>, ApproximateMath, LibraryMath>::Type>::Type;
