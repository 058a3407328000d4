// Normalizes the channels of each pixel, or computes a gradient. The formulas are in kernels/norm/layer_norm.cu.
#include <algorithm>

#include "common/registry.hpp"
#include "norm/statistics.h"

namespace {

enum Pass { FORWARD, INPUT_GRADIENT, PARAMETER_GRADIENTS };  // As in convnet/ir/ops/layer_norm.py.

template <class Term> float sum_of(int channels, Term term) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int c = 0; c < channels; ++c) sum += term(c);
  return sum;
}

// Calls body(pixel, at) for each pixel of `out`, whose first value is out.data[at], and then applies the epilogue.
template <class Body> void for_each_pixel(const Output& out, i64 cost, Body body) {
  parallel_for(out.pixels(), cost, [&](i64 first, i64 last) {
    for (i64 pixel = first; pixel < last; ++pixel) {
      body(pixel, pixel * out.channels);
      out.finish(pixel * out.channels, out.channels);
    }
  });
}

void layer_norm(const Constants& constants, const Output& out, const float* x, const float* dy, const float* scale,
                const float* shift, NormStatistics* saved, float* shift_parts) {
  const int pass = constants.at("PASS"), kind = constants.at("KIND"), channels = out.channels;
  const float epsilon = constants.at("EPSILON");
  const i64 input_pixels = constants.at("INPUT_PIXELS"), parts = out.pixels();

  const auto forward = [&](i64 pixel, i64 at) {
    const float* inputs = x + at;
    const auto own = pixel_statistics(kind, channels, epsilon, inputs[0], [=](auto term) {
      return sum_of(channels, [=](int c) { return term(inputs[c]); });
    });
    if (saved) saved[pixel] = own;
    if (scale)
      for (int c = 0; c < channels; ++c) out.data[at + c] = scale[c] * own.normalized(inputs[c]) + shift[c];
    else
      for (int c = 0; c < channels; ++c) out.data[at + c] = own.normalized(inputs[c]);
  };
  const auto input_gradient = [&](i64 pixel, i64 at) {
    const NormStatistics own = saved[pixel];
    const auto z = [=](int c) { return own.normalized(x[at + c]); };
    const auto write = [&](auto dz) {
      const float mean = kind == LAYER_NORM ? sum_of(channels, dz) / channels : 0;
      const float weighted_sum = sum_of(channels, [=](int c) { return dz(c) * z(c); });
      for (int c = 0; c < channels; ++c) out.data[at + c] = own.input_gradient(z(c), dz(c), mean, weighted_sum);
    };
    if (scale) write([=](int c) { return scale[c] * dy[at + c]; });
    else write([=](int c) { return dy[at + c]; });
  };
  const auto parameter_gradients = [&](i64 part, i64 at) {
    float* __restrict__ scale_sums = out.data + at, * __restrict__ shift_sums = shift_parts + at;
    std::fill_n(scale_sums, channels, 0.f), std::fill_n(shift_sums, channels, 0.f);
    for (i64 pixel = input_pixels * part / parts; pixel < input_pixels * (part + 1) / parts; ++pixel) {
      const NormStatistics own = saved[pixel];
      const float *inputs = x + pixel * channels, *gradients = dy + pixel * channels;
      for (int c = 0; c < channels; ++c)
        scale_sums[c] += gradients[c] * own.normalized(inputs[c]), shift_sums[c] += gradients[c];
    }
  };

  const i64 cost = input_pixels / parts * 4 * channels;
  if (pass == FORWARD) for_each_pixel(out, cost, forward);
  else if (pass == INPUT_GRADIENT) for_each_pixel(out, cost, input_gradient);
  else for_each_pixel(out, cost, parameter_gradients);
}
REGISTER_LOOP(layer_norm);

}  // namespace
