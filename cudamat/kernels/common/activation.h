// Elementwise activations, their gradients, and dropout masks.
#pragma once
#include "common/philox.h"

// Mirrors ops/epilogue.py. TANGENT is tanh. It and the names that end in _OF_X avoid those of formulas.h.
enum Activation {
  LINEAR,
  LOGISTIC,
  RELU,
  LEAKY_RELU,
  RELU6,
  TANGENT,
  GELU,
  SILU,
  ELU,
  SELU,
  HARD_TANH,
  RAMP,
  LOGGY,
  LHTAN,
  PLSE,
  STAIR,
  GELU_TANH,
  QUICK_GELU,
  HARD_SIGMOID,
  HARD_SWISH,
  SOFTPLUS_OF_X,
  MISH,
  SOFTSIGN,
  ABS_OF_X,
  SQUARE_OF_X,
  SQRT_OF_X,
  RECIPROCAL_OF_X,
  EXP_OF_X,
  LOG_OF_X,
  ERF_OF_X,
  SIN_OF_X,
  COS_OF_X,
  FLOOR_OF_X,
  CEIL_OF_X,
  ROUND_OF_X,
  SIGN_OF_X,
  ACTIVATION_COUNT
};

constexpr float SELU_SCALE = 1.05070099f, SELU_SCALED_ALPHA = 1.75809934f, QUICK_GELU_SCALE = 1.702f;
// GELU_TANH is x * logistic(GELU_LINEAR * x + GELU_CUBIC * x^3), because 1 + tanh(u) = 2 * logistic(2 * u).
constexpr float GELU_LINEAR = 1.59576912f, GELU_CUBIC = 0.0713548163f;
constexpr float SATURATED = 20;  // Beyond this, GELU_TANH and MISH have the slope 1, to float32's precision.

// The functions on which the common activations rest. The CPU and 16-bit epilogues replace them with faster ones.
struct LibraryMath {
  static float exp(float x) { return expf(x); }
  static float logistic(float x) { return sigmoid(x); }
  static float normal_cdf(float x) { return 0.5f * erfcf(-0.707106781f * x); }
};

inline float clamped(float x, float low, float high) { return smaller(larger(x, low), high); }
inline float hard_sigmoid(float x) { return clamped(x * (1.f / 6) + 0.5f, 0, 1); }
inline float signum(float x) { return x > 0 ? 1 : x < 0 ? -1 : x; }

template <class Math> inline float silu(float x) { return x * Math::logistic(x); }

// Returns tanh(softplus(x)), given exp(x).
inline float tanh_of_softplus(float power) { return power * (power + 2) / (power * (power + 2) + 2); }

template <class Math> inline float gelu_tanh_slope(float x) {
  x = clamped(x, -SATURATED, SATURATED);
  const float gate = Math::logistic(x * (GELU_LINEAR + GELU_CUBIC * x * x));
  return gate * (1 + x * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x));
}

template <class Math> inline float mish_slope(float x) {
  x = smaller(x, SATURATED);
  const float power = Math::exp(x), divisor = power * (power + 2) + 2;
  return tanh_of_softplus(power) + x * (4 * power * (power + 1) / (divisor * divisor));
}

// Applies an activation. A NaN stays a NaN, so that divergence is visible. Only LEAKY_RELU reads `slope`.
template <class Math = LibraryMath> inline float activate(int activation, float x, float slope) {
  switch (activation) {
    case LOGISTIC: return Math::logistic(x);
    case RELU: return x < 0 ? 0 : x;
    case LEAKY_RELU: return x < 0 ? slope * x : x;
    case RELU6: return x < 0 ? 0 : x > 6 ? 6 : x;
    case TANGENT: return tanhf(x);
    case GELU: return x * Math::normal_cdf(x);
    case SILU: return silu<Math>(x);
    case ELU: return x < 0 ? expm1f(x) : x;
    case SELU: return x < 0 ? SELU_SCALED_ALPHA * expm1f(x) : SELU_SCALE * x;
    case HARD_TANH: return x < -1 ? -1 : x > 1 ? 1 : x;
    case RAMP: return (x < 0 ? 0.1f : 1.1f) * x;
    case LOGGY: return tanhf(0.5f * x);
    case LHTAN: return x < 0 ? 0.001f * x : x > 1 ? 0.001f * (x - 1) + 1 : x;
    case PLSE: return x < -4 ? 0.01f * (x + 4) : x > 4 ? 0.01f * (x - 4) + 1 : 0.125f * x + 0.5f;
    case STAIR: return floorf(0.5f * x) + larger(x - 2 * floorf(0.5f * x) - 1, 0.f);
    case GELU_TANH: return x * Math::logistic(x * (GELU_LINEAR + GELU_CUBIC * x * x));
    case QUICK_GELU: return x * Math::logistic(QUICK_GELU_SCALE * x);
    case HARD_SIGMOID: return hard_sigmoid(x);
    case HARD_SWISH: return x * hard_sigmoid(x);
    case SOFTPLUS_OF_X: return larger(x, 0.f) + log1pf(expf(-fabsf(x)));
    case MISH: return x * tanh_of_softplus(Math::exp(smaller(x, SATURATED)));
    case SOFTSIGN: return x / (1 + fabsf(x));
    case ABS_OF_X: return fabsf(x);
    case SQUARE_OF_X: return x * x;
    case SQRT_OF_X: return sqrtf(x);
    case RECIPROCAL_OF_X: return 1 / x;
    case EXP_OF_X: return Math::exp(x);
    case LOG_OF_X: return logf(x);
    case ERF_OF_X: return erff(x);
    case SIN_OF_X: return sinf(x);
    case COS_OF_X: return cosf(x);
    case FLOOR_OF_X: return floorf(x);
    case CEIL_OF_X: return ceilf(x);
    case ROUND_OF_X: return rintf(x);
    case SIGN_OF_X: return signum(x);
    default: return x;
  }
}

// Returns the gradient with respect to the activation's input. `saved` is the activation's input or its output: see
// `needs_input` in ops/epilogue.py. A dropout with `keep_prob` may have followed LOGISTIC or RELU. A dropped unit has
// the output 0, where both derivatives are 0, so no mask is needed.
template <class Math = LibraryMath>
inline float activation_gradient(int activation, float gradient, float saved, float keep_prob, float slope) {
  switch (activation) {
    case LOGISTIC: return gradient * saved * (1 - saved * keep_prob);
    case RELU: return saved > 0 ? gradient * (1 / keep_prob) : 0;
    case LEAKY_RELU: return saved > 0 ? gradient : slope * gradient;
    case RELU6: return saved > 0 && saved < 6 ? gradient : 0;
    case TANGENT: return gradient * (1 - saved * saved);
    case GELU: return gradient * (Math::normal_cdf(saved) + saved * 0.398942280f * Math::exp(-0.5f * saved * saved));
    case SILU: {
      const float gate = Math::logistic(saved);
      return gradient * (gate + gate * (1 - gate) * saved);
    }
    case ELU: return saved > 0 ? gradient : gradient * (saved + 1);
    case SELU: return gradient * (saved > 0 ? SELU_SCALE : saved + SELU_SCALED_ALPHA);
    case HARD_TANH: return saved > -1 && saved < 1 ? gradient : 0;
    case RAMP: return gradient * (saved > 0 ? 1.1f : 0.1f);
    case LOGGY: return gradient * 0.5f * (1 - saved * saved);
    case LHTAN: return saved > 0 && saved < 1 ? gradient : 0.001f * gradient;
    case PLSE: return gradient * (saved < -4 || saved > 4 ? 0.01f : 0.125f);
    case STAIR: return saved - 2 * floorf(0.5f * saved) > 1 ? gradient : 0;
    case GELU_TANH: return gradient * gelu_tanh_slope<Math>(saved);
    case QUICK_GELU: {
      const float gate = Math::logistic(QUICK_GELU_SCALE * saved);
      return gradient * (gate + QUICK_GELU_SCALE * gate * (1 - gate) * saved);
    }
    case HARD_SIGMOID: return saved > -3 && saved < 3 ? gradient * (1.f / 6) : 0;
    case HARD_SWISH: return saved <= -3 ? 0 : saved >= 3 ? gradient : gradient * (saved * (1.f / 3) + 0.5f);
    case SOFTPLUS_OF_X: return gradient * Math::logistic(saved);
    case MISH: return gradient * mish_slope<Math>(saved);
    case SOFTSIGN: return gradient / ((1 + fabsf(saved)) * (1 + fabsf(saved)));
    case ABS_OF_X: return gradient * signum(saved);
    case SQUARE_OF_X: return gradient * 2 * saved;
    case SQRT_OF_X: return gradient * 0.5f / saved;
    case RECIPROCAL_OF_X: return -gradient * saved * saved;
    case EXP_OF_X: return gradient * saved;
    case LOG_OF_X: return gradient / saved;
    case ERF_OF_X: return gradient * 1.12837917f * Math::exp(-saved * saved);
    case SIN_OF_X: return gradient * cosf(saved);
    case COS_OF_X: return -gradient * sinf(saved);
    case FLOOR_OF_X:
    case CEIL_OF_X:
    case ROUND_OF_X:
    case SIGN_OF_X: return 0;
    default: return gradient;
  }
}

// Returns the random bits for eight channels of a pixel, 16 bits each. The pitch plays no part, so both back ends drop
// the same units.
inline RandomBits dropout_bits(u64 key, u64 step, i64 pixel, int channels, int channel) {
  return philox(key, step, pixel * ceil_div(channels, 8) + channel / 8);
}
inline bool is_dropped(u32 word, int channel, u32 threshold) { return (word >> channel % 2 * 16 & 0xFFFF) < threshold; }
