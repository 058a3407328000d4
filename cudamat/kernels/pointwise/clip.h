// Clips a value, or takes a gradient back through the clip.
#pragma once
#include "common/portable.h"

struct Clip {
  float low, high;

  // Takes the bits of the two floats, because a kernel's constant cannot be infinite.
  Clip(u32 low_bits, u32 high_bits) { memcpy(&low, &low_bits, 4), memcpy(&high, &high_bits, 4); }

  // A NaN stays a NaN. If low > high, the result is `high`, as ONNX defines.
  float forward(float x) const { return smaller(larger(x, low), high); }
  float backward(float x, float dy) const { return low < x && x < high ? dy : 0; }
};
