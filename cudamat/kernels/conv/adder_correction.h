// Turns a convolution's weight gradient into an adder layer's. The contract is in ops/adder.py.
#pragma once
#include "common/thread_group.h"

struct AdderCorrection {
  i64 h, w, p, q, r, s, stride_y, stride_x, pad_y, pad_x, channels, pitch, dy_pitch;
  const float *products, *dy_sums, *filters;
  const float* pivot;  // If it is not null, `products` were taken with pivot - x instead of x.
  float* out;

  void correct(i64 filter, int tap, float scale) const {
    const ThreadGroup group;
    // the sums of dy over the windows where this tap is in the image, or in the padding
    double inside = 0, outside = 0;
    for (int position = group.rank; position < p * q; position += group.size) {
      const u32 y = position / int(q) * stride_y - pad_y + tap / int(s);
      const u32 x = position % int(q) * stride_x - pad_x + tap % int(s);
      (y < h && x < w ? inside : outside) += dy_sums[position * dy_pitch + filter];
    }
    inside = group.sum(inside), outside = group.sum(outside);
    for (i64 channel = group.rank; channel < pitch; channel += group.size) {
      const i64 at = (filter * r * s + tap) * pitch + channel;
      const double weight = filters[at], center = pivot ? pivot[channel] : 0;
      const double sum = (pivot ? -products[at] : products[at]) - inside * (weight - center) - outside * weight;
      out[at] = channel < channels ? scale * sum : 0;
    }
  }
};
