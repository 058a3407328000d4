// The loop around kernels/layout/rearrangement.h.
#include "layout/layout.hpp"

void cpu::rearrange(Rearrangement how, const float* x, const Output& out) {
  parallel_for(out.pixels(), 20 + out.channels, [&](i64 first, i64 last) {
    for (i64 pixel = first; pixel < last; ++pixel) {
      float* __restrict__ to = out.data + pixel * out.channels;
      memset(to, 0, out.channels * sizeof(float));
      for (int channel = 0; channel < out.channels; channel += how.run)
        how.sources(pixel, channel, [&](i64 at) {
          for (int i = 0; i < how.run; ++i) to[channel + i] += x[at + i];
        });
      out.finish(pixel * out.channels, out.channels);
    }
  });
}
