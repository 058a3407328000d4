// Gaussian dropout, four channels at a time.
#pragma once
#include "common/philox.h"

struct GaussianDropout {
  float std_dev, limit;  // A limit that is not positive is disabled.
  u64 key, step;

  // `read(i)` returns channel + i of the forward pass's input. With `is_backward`, `values` hold the output's
  // gradients.
  template <class Read>
  void apply(bool is_backward, i64 pixel, int channels, int channel, Read read, float* values) const {
    float noise[4];
    draw_four(true, philox(key, step, pixel * ceil_div(channels, 4) + channel / 4), noise);
    for (int i = 0; i < smaller(4, channels - channel); ++i) {
      const float factor = 1 + std_dev * noise[i], y = read(i) * factor;
      const bool is_clipped = limit > 0 && fabsf(y) > limit;
      if (is_backward) values[i] = is_clipped ? 0 : values[i] * factor;
      else values[i] = is_clipped ? copysignf(limit, y) : y;
    }
  }
};
