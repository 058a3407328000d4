// Activations and dropout, element by element.
#pragma once
#include "philox.h"

enum Activation { LINEAR, LOGISTIC, RELU };  // as in ops/epilogue.py

// A NaN stays a NaN, so that a diverged network shows.
inline float activate(int activation, float x) {
  if (activation == RELU) return x < 0 ? 0 : x;
  return activation == LOGISTIC ? 1 / (1 + expf(-x)) : x;
}

// The gradient before the activation, from y = dropout(activate(x)) and the share `kept` of dropout.
// A dropped unit has y = 0, where both slopes are 0, so no mask is needed.
inline float through_activation(int activation, float gradient, float y, float kept) {
  if (activation == RELU) return y > 0 ? gradient * (1 / kept) : 0;
  return gradient * y * (1 - y * kept);
}

// One draw decides eight channels of a pixel, with 16 bits each. The pitch plays no part, so both back ends drop
// the same units.
inline RandomBits dropout_bits(u64 key, u64 step, i64 pixel, int channels, int channel) {
  return philox(key, step, pixel * ceil_div(channels, 8) + channel / 8);
}
inline bool is_dropped(u32 word, int channel, u32 threshold) { return (word >> channel % 2 * 16 & 0xFFFF) < threshold; }
