// Locally connected layers. The arithmetic is in kernels/conv/local.h.
#include "conv/conv.hpp"

void cpu::local(int pass, Local layer, const float* first, const float* second, const Output& out) {
  const auto read_first = [=](i64 at) { return first[at]; };
  const auto read_second = [=](i64 at) { return second[at]; };
  const i64 operations = i64(layer.samples) * layer.p * layer.q * layer.filters * layer.r * layer.s * layer.channels;
  parallel_for(out.pixels(), operations / out.pixels() + 1, [&](i64 begin, i64 end) {
    for (i64 pixel = begin; pixel < end; ++pixel) {
      for (int channel = 0; channel < out.channels; ++channel)
        out.data[pixel * out.channels + channel] = layer.result(pass, pixel, channel, read_first, read_second);
      out.finish(pixel * out.channels, out.channels);
    }
  });
}
