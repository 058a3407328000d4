// Elementwise activations, their gradients, and dropout masks.
#pragma once
#include "common/philox.h"

// Mirrors ops/epilogue.py. TANGENT is tanh: formulas.h already uses the name TANH.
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
  STAIR
};

constexpr float SELU_SCALE = 1.05070099f, SELU_SCALED_ALPHA = 1.75809934f;

inline float normal_cdf(float x) { return 0.5f * erfcf(-0.707106781f * x); }

// Applies an activation. A NaN stays a NaN, so that divergence is visible. Only LEAKY_RELU reads `slope`.
inline float activate(int activation, float x, float slope) {
  switch (activation) {
    case LOGISTIC: return sigmoid(x);
    case RELU: return x < 0 ? 0 : x;
    case LEAKY_RELU: return x < 0 ? slope * x : x;
    case RELU6: return x < 0 ? 0 : x > 6 ? 6 : x;
    case TANGENT: return tanhf(x);
    case GELU: return x * normal_cdf(x);
    case SILU: return x * sigmoid(x);
    case ELU: return x < 0 ? expm1f(x) : x;
    case SELU: return x < 0 ? SELU_SCALED_ALPHA * expm1f(x) : SELU_SCALE * x;
    case HARD_TANH: return x < -1 ? -1 : x > 1 ? 1 : x;
    case RAMP: return (x < 0 ? 0.1f : 1.1f) * x;
    case LOGGY: return tanhf(0.5f * x);
    case LHTAN: return x < 0 ? 0.001f * x : x > 1 ? 0.001f * (x - 1) + 1 : x;
    case PLSE: return x < -4 ? 0.01f * (x + 4) : x > 4 ? 0.01f * (x - 4) + 1 : 0.125f * x + 0.5f;
    case STAIR: return floorf(0.5f * x) + larger(x - 2 * floorf(0.5f * x) - 1, 0.f);
    default: return x;
  }
}

// Returns the gradient with respect to the activation's input. `saved` is the activation's input or its output: see
// `needs_input` in ops/epilogue.py. A dropout with `keep_prob` may have followed LOGISTIC or RELU. A dropped unit has
// the output 0, where both derivatives are 0, so no mask is needed.
inline float activation_gradient(int activation, float gradient, float saved, float keep_prob, float slope) {
  switch (activation) {
    case LOGISTIC: return gradient * saved * (1 - saved * keep_prob);
    case RELU: return saved > 0 ? gradient * (1 / keep_prob) : 0;
    case LEAKY_RELU: return saved > 0 ? gradient : slope * gradient;
    case RELU6: return saved > 0 && saved < 6 ? gradient : 0;
    case TANGENT: return gradient * (1 - saved * saved);
    case GELU: return gradient * (normal_cdf(saved) + saved * 0.398942280f * expf(-0.5f * saved * saved));
    case SILU: return gradient * sigmoid(saved) * (1 + saved * sigmoid(-saved));
    case ELU: return saved > 0 ? gradient : gradient * (saved + 1);
    case SELU: return gradient * (saved > 0 ? SELU_SCALE : saved + SELU_SCALED_ALPHA);
    case HARD_TANH: return saved > -1 && saved < 1 ? gradient : 0;
    case RAMP: return gradient * (saved > 0 ? 1.1f : 0.1f);
    case LOGGY: return gradient * 0.5f * (1 - saved * saved);
    case LHTAN: return saved > 0 && saved < 1 ? gradient : 0.001f * gradient;
    case PLSE: return gradient * (saved < -4 || saved > 4 ? 0.01f : 0.125f);
    case STAIR: return saved - 2 * floorf(0.5f * saved) > 1 ? gradient : 0;
    default: return gradient;
  }
}

// Returns the random bits for eight channels of a pixel, 16 bits each. The pitch plays no part, so both back ends drop
// the same units.
inline RandomBits dropout_bits(u64 key, u64 step, i64 pixel, int channels, int channel) {
  return philox(key, step, pixel * ceil_div(channels, 8) + channel / 8);
}
inline bool is_dropped(u32 word, int channel, u32 threshold) { return (word >> channel % 2 * 16 & 0xFFFF) < threshold; }
