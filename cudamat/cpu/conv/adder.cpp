// Adder layers. Each function has the contract of its op in ops/adder.py.
#include <algorithm>

#include "conv/conv.hpp"

void cpu::adder_forward(Images x, Images filters, const Output& y, Window window) {
  const i64 depth = filters.sample_size();
  parallel_for(y.pixels(), depth * y.channels / 4, [&](i64 first, i64 last) {
    float* __restrict__ patch = scratch(depth);
    for (i64 pixel = first; pixel < last; ++pixel) {
      const i64 image = pixel / y.width / y.height, top = pixel / y.width % y.height * window.stride_y - window.pad_y;
      const i64 left = pixel % y.width * window.stride_x - window.pad_x;
      for (int tap = 0; tap < window.height * window.width; ++tap) {
        const i64 row = top + tap / window.width, column = left + tap % window.width;
        float* to = patch + i64(tap) * x.channels;
        if (u64(row) < u64(x.height) && u64(column) < u64(x.width))
          std::copy_n(x.at(image, row, column), x.channels, to);
        else std::fill_n(to, x.channels, 0.f);
      }
      // Four independent sums hide the latency of an addition.
      for (int filter = 0; filter < y.channels; filter += 4) {
        const auto weights = [&](int i) { return filters.at(smaller(filter + i, y.channels - 1), 0, 0); };
        const float *w0 = weights(0), *w1 = weights(1), *w2 = weights(2), *w3 = weights(3);
        float s0 = 0, s1 = 0, s2 = 0, s3 = 0;
#pragma omp simd reduction(+ : s0, s1, s2, s3)
        for (i64 i = 0; i < depth; ++i) {
          s0 += fabsf(patch[i] - w0[i]), s1 += fabsf(patch[i] - w1[i]);
          s2 += fabsf(patch[i] - w2[i]), s3 += fabsf(patch[i] - w3[i]);
        }
        const float sums[] = {-s0, -s1, -s2, -s3};
        std::copy_n(sums, smaller(4, y.channels - filter), y.data + pixel * y.channels + filter);
      }
      y.finish(pixel * y.channels, y.channels);
    }
  });
}

namespace {

// Adds one tap's terms to RUN channels of a pixel. `weights` are those of the first filter.
template <int RUN>
void add_clipped(const float* x, const float* dy, const float* weights, const Images& filters, float* dx) {
  float sums[RUN] = {};
  for (int filter = 0; filter < filters.count; ++filter, weights += filters.sample_size())
#pragma omp simd
    for (int i = 0; i < RUN; ++i) sums[i] += dy[filter] * larger(smaller(weights[i] - x[i], 1.f), -1.f);
  for (int i = 0; i < RUN; ++i) dx[i] += sums[i];
}

}  // namespace

void cpu::adder_input_gradient(const float* x, Images dy, Images filters, const Output& dx, Window window) {
  parallel_for(dx.pixels(), filters.sample_size() * filters.count / 2, [&](i64 first, i64 last) {
    for (i64 pixel = first; pixel < last; ++pixel) {
      const float* own = x + pixel * dx.channels;
      float* sums = dx.data + pixel * dx.channels;
      std::fill_n(sums, dx.channels, 0.f);
      const int row = pixel / dx.width % dx.height + window.pad_y, column = pixel % dx.width + window.pad_x;
      for (int r = row % window.stride_y; r <= smaller(row, window.height - 1); r += window.stride_y)
        for (int s = column % window.stride_x; s <= smaller(column, window.width - 1); s += window.stride_x) {
          const int down = (row - r) / window.stride_y, across = (column - s) / window.stride_x;
          if (down >= dy.height || across >= dy.width) continue;
          const float *gradient = dy.at(pixel / dx.width / dx.height, down, across), *weights = filters.at(0, r, s);
          int c = 0;
          for (; c + 16 <= dx.channels; c += 16) add_clipped<16>(own + c, gradient, weights + c, filters, sums + c);
          for (; c + 4 <= dx.channels; c += 4) add_clipped<4>(own + c, gradient, weights + c, filters, sums + c);
          for (; c < dx.channels; ++c) add_clipped<1>(own + c, gradient, weights + c, filters, sums + c);
        }
      dx.finish(pixel * dx.channels, dx.channels);
    }
  });
}
