// Cross-map response norm and its gradient, a pixel at a time. The formulas are in kernels/norm/response_norm.cu.
#include "norm/norm.hpp"
#include "norm/window_sums.h"

void cpu::response_norm(const float* x, const float* dy, const Output& out, int size, float add_scale, float power,
                        bool blocked) {
  const int channels = out.channels;
  parallel_for(out.pixels(), 10 * i64(channels), [&](i64 first, i64 last) {
    float* __restrict__ values = scratch(2 * i64(channels));
    float* __restrict__ sums = values + channels;
    const auto sum_windows = [&](int before) {
      for (int start = 0; start < channels; start += size)
        window_sums(values, sums, channels, size, before, blocked, start, [](int channel) { return channel; });
    };
    for (i64 at = first * channels; at < last * channels; at += channels) {
      const float *input = x + at, *scaled = dy ? dy + at : input;
      float* __restrict__ result = out.data + at;
      for (int c = 0; c < channels; ++c) values[c] = input[c] * input[c];
      sum_windows(size / 2);
      for (int c = 0; c < channels; ++c) sums[c] = 1 + add_scale * sums[c];
      if (power == 0.75f)
        for (int c = 0; c < channels; ++c) result[c] = scaled[c] * inverse_power(sums[c], 0.75f);
      else
        for (int c = 0; c < channels; ++c) result[c] = scaled[c] * inverse_power(sums[c], power);
      if (dy) {
        for (int c = 0; c < channels; ++c) values[c] = result[c] * input[c] / sums[c];
        sum_windows(size - 1 - size / 2);
        for (int c = 0; c < channels; ++c) result[c] -= 2 * add_scale * power * input[c] * sums[c];
      }
      out.finish(at, channels);
    }
  });
}
