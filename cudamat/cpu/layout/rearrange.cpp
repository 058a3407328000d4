// The CPU's counterpart of kernels/layout/rearrange.cu.
#include <algorithm>

#include "layout/layout.hpp"

void cpu::rearrange(Rearrangement how, const float* x, const int* table, float fill, const float* factors,
                    i64 factor_pixels, const Output& out) {
  parallel_for(out.pixels(), 20 + out.channels, [&](i64 first, i64 last) {
    for (i64 pixel = first; pixel < last; ++pixel) {
      float* __restrict__ to = out.data + pixel * out.channels;
      std::fill_n(to, out.channels, fill);
      for (int channel = 0; channel < out.channels; channel += how.run)
        how.sources(table, pixel, channel, [&](i64 at) {
          for (int i = 0; i < how.run; ++i) to[channel + i] = how.is_sum ? to[channel + i] + x[at + i] : x[at + i];
        });
      if (factors) {
        const float* row = factors + pixel % factor_pixels * out.channels;
        for (int channel = 0; channel < out.channels; ++channel) to[channel] *= row[channel];
      }
      out.finish(pixel * out.channels, out.channels);
    }
  });
}
