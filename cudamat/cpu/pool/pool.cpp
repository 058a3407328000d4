// Max and average pooling, with the channels of a pixel in the innermost loop.
#include <algorithm>

#include "pool/pool.hpp"
#include "pool/pool_window.h"

namespace {

// The part of one window that lies in the image.
struct ClippedWindow {
  int top, bottom, left, right, counted;

  ClippedWindow(const Images& image, Window window, int kind, int p, int q) {
    const int y = p * window.stride_y - window.pad_y, x = q * window.stride_x - window.pad_x;
    top = larger(y, 0), bottom = smaller(y + window.height, image.height);
    left = larger(x, 0), right = smaller(x + window.width, image.width);
    counted = counted_taps(kind, y, window.height, image.height, window.pad_bottom) *
              counted_taps(kind, x, window.width, image.width, window.pad_right);
  }

  float inverse_area() const { return 1.f / counted; }

  template <class Visit> void for_each_pixel(Visit visit) const {
    for (int y = top; y < bottom; ++y)
      for (int x = left; x < right; ++x) visit(y, x);
  }
};

}  // namespace

void cpu::pool_forward(Images x, const Output& y, Window window, int kind) {
  const bool average = is_average(kind);
  const i64 line = i64(y.width) * y.channels;
  const int channels = y.channels;
  parallel_for(i64(y.count) * y.height, line * window.height * window.width / 4, [&](i64 first, i64 last) {
    for (i64 row = first; row < last; ++row) {
      for (int q = 0; q < y.width; ++q) {
        const ClippedWindow clipped(x, window, kind, row % y.height, q);
        float* __restrict__ out = y.data + row * line + i64(q) * channels;
        std::fill_n(out, channels, average ? 0.f : -INFINITY);
        clipped.for_each_pixel([&, image = row / y.height](int r, int s) {
          const float* __restrict__ in = x.at(image, r, s);
          if (average)
            for (int c = 0; c < channels; ++c) out[c] += in[c];
          else
            for (int c = 0; c < channels; ++c) out[c] = larger(out[c], in[c]);
        });
        if (const float inverse_area = clipped.inverse_area(); average)
          for (int c = 0; c < channels; ++c) out[c] *= inverse_area;
      }
      y.finish(row * line, line);
    }
  });
}

void cpu::pool_backward(Images dy, const float* x, const float* y, const Output& dx, Window window, int kind) {
  const bool average = is_average(kind);
  const int channels = dy.channels;
  parallel_for(dy.count, dy.sample_size() * window.height * window.width / 4, [&](i64 first, i64 last) {
    float* __restrict__ remaining = scratch(channels);  // the part of a window's gradient that no maximum has taken
    const float fraction_left = kind == FIRST_MAXIMUM ? 0 : 1;
    for (i64 image = first; image < last; ++image) {
      std::fill_n(dx.at(image, 0, 0), dx.sample_size(), 0.f);
      for (int p = 0; p < dy.height; ++p)
        for (int q = 0; q < dy.width; ++q) {
          const ClippedWindow clipped(dx, window, kind, p, q);
          const float* __restrict__ gradient = dy.at(image, p, q);
          std::copy_n(gradient, channels, remaining);
          clipped.for_each_pixel([&, inverse_area = clipped.inverse_area()](int r, int s) {
            float* __restrict__ out = dx.at(image, r, s);
            if (average) {
              for (int c = 0; c < channels; ++c) out[c] += inverse_area * gradient[c];
              return;
            }
            const float *own = x + (out - dx.data), *maximum = y + (gradient - dy.data);
            for (int c = 0; c < channels; ++c) {
              const float whole = remaining[c];
              out[c] += own[c] == maximum[c] ? whole : 0;
              remaining[c] = own[c] == maximum[c] ? fraction_left * whole : whole;
            }
          });
        }
      dx.finish(image * dx.sample_size(), dx.sample_size());
    }
  });
}
