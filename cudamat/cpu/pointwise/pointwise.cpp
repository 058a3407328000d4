// Ops that compute each result from the same pixel of their operands.
#include "pointwise/pointwise.hpp"

void cpu::pointwise(const float* x, const Output& out) {
  parallel_for(out.pixels() * out.channels, 1, [&](i64 first, i64 last) { out.copy_from(x, first, last); });
}

void cpu::gaussian_dropout(GaussianDropout dropout, const float* x, const float* dy, const Output& out) {
  parallel_for(out.pixels(), 30 * out.channels, [&](i64 first, i64 last) {
    for (i64 pixel = first; pixel < last; ++pixel) {
      const i64 start = pixel * out.channels;
      if (dy) memcpy(out.data + start, dy + start, out.channels * sizeof(float));
      for (int channel = 0; channel < out.channels; channel += 4) {
        const auto read = [&](int i) { return x[start + channel + i]; };
        dropout.apply(dy != nullptr, pixel, out.channels, channel, read, out.data + start + channel);
      }
      out.finish(start, out.channels);
    }
  });
}
