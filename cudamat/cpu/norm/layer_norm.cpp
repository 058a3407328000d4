// Normalizes the channels of each pixel, or computes a gradient. The formulas are in kernels/norm/layer_norm.cu.
#include <algorithm>

#include "common/registry.hpp"

namespace {

enum Pass { FORWARD, INPUT_GRADIENT, PARAMETER_GRADIENTS };  // As in convnet/ir/ops/layer_norm.py.

// The mean is kept as the pixel's first value plus an offset, so that a large mean costs no accuracy.
struct Statistics {
  float pivot, offset, inverse_std, unused;

  float centered(float x) const { return (x - pivot) - offset; }
  float normalized(float x) const { return centered(x) * inverse_std; }
};

template <class Term> float mean_of(int channels, Term term) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int c = 0; c < channels; ++c) sum += term(c);
  return sum / channels;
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
                const float* shift, Statistics* saved, float* shift_parts) {
  const int pass = constants.at("PASS"), channels = out.channels;
  const float epsilon = constants.at("EPSILON");
  const i64 input_pixels = constants.at("INPUT_PIXELS"), parts = out.pixels();

  const auto forward = [&](i64 pixel, i64 at) {
    Statistics own = {x[at], 0, 0, 0};
    own.offset = mean_of(channels, [=](int c) { return x[at + c] - own.pivot; });
    const float variance = mean_of(channels, [=](int c) { return own.centered(x[at + c]) * own.centered(x[at + c]); });
    own.inverse_std = 1 / sqrtf(variance + epsilon);
    if (saved) saved[pixel] = own;
    for (int c = 0; c < channels; ++c) out.data[at + c] = scale[c] * own.normalized(x[at + c]) + shift[c];
  };
  const auto input_gradient = [&](i64 pixel, i64 at) {
    const Statistics own = saved[pixel];
    const auto z = [=](int c) { return own.normalized(x[at + c]); };
    const auto dz = [=](int c) { return scale[c] * dy[at + c]; };
    const float mean = mean_of(channels, dz), weighted_mean = mean_of(channels, [=](int c) { return dz(c) * z(c); });
    for (int c = 0; c < channels; ++c) out.data[at + c] = (dz(c) - mean - z(c) * weighted_mean) * own.inverse_std;
  };
  const auto parameter_gradients = [&](i64 part, i64 at) {
    float* __restrict__ scale_sums = out.data + at, * __restrict__ shift_sums = shift_parts + at;
    std::fill_n(scale_sums, channels, 0.f), std::fill_n(shift_sums, channels, 0.f);
    for (i64 pixel = input_pixels * part / parts; pixel < input_pixels * (part + 1) / parts; ++pixel) {
      const Statistics own = saved[pixel];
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
