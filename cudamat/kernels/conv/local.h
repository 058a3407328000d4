// Locally connected layers, one output element at a time. The layouts are described in ops/local.py.
#pragma once
#include "common/portable.h"

enum LocalPass { LOCAL_FORWARD, LOCAL_INPUT_GRADIENT, LOCAL_WEIGHT_GRADIENT };  // Mirrors `Mode` in ops/conv_gemm.py.

// A layer that maps x (samples, h, w, channels) to y (samples, p, q, filters), with r x s windows.
struct Local {
  int samples, h, w, channels, p, q, filters, r, s, stride_y, stride_x, pad_y, pad_x;
  int x_pitch, y_pitch, filter_pitch;

  i64 x_at(int image, int row, int column) const { return ((i64(image) * h + row) * w + column) * x_pitch; }
  i64 y_at(int image, int position) const { return (i64(image) * p * q + position) * y_pitch; }
  i64 filter_at(int filter, int tap, int position) const {
    return (i64(filter) * r * s + tap) * filter_pitch + position * channels;
  }

  // Calls visit(row, column) if that tap of the window at `position` lies in the image.
  template <class Visit> void visit_tap(int position, int tap, Visit visit) const {
    const int row = position / q * stride_y - pad_y + tap / s, column = position % q * stride_x - pad_x + tap % s;
    if (u32(row) < u32(h) && u32(column) < u32(w)) visit(row, column);
  }

  // Returns one output element. `first` and `second` read the pass's operands: x and the filters, dy and the filters,
  // or x and dy.
  template <class First, class Second>
  float result(int pass, u32 pixel, int channel, First first, Second second) const {
    float sum = 0;
    if (pass == LOCAL_FORWARD) {
      const int image = pixel / (p * q), position = pixel % (p * q);
      for (int tap = 0; tap < r * s; ++tap)
        visit_tap(position, tap, [&](int row, int column) {
          const i64 x = x_at(image, row, column), weights = filter_at(channel, tap, position);
          for (int c = 0; c < channels; ++c) sum += first(x + c) * second(weights + c);
        });
    } else if (pass == LOCAL_INPUT_GRADIENT) {
      for (int tap = 0; tap < r * s; ++tap) {
        const int down = int(pixel / w % h) + pad_y - tap / s, across = int(pixel % w) + pad_x - tap % s;
        if (down < 0 || across < 0 || down % stride_y || across % stride_x) continue;
        if (down / stride_y >= p || across / stride_x >= q) continue;
        const int position = down / stride_y * q + across / stride_x;
        const i64 dy = y_at(pixel / (h * w), position);
        for (int f = 0; f < filters; ++f) sum += first(dy + f) * second(filter_at(f, tap, position) + channel);
      }
    } else {
      const int filter = pixel / (r * s), position = channel / channels;
      visit_tap(position, pixel % (r * s), [&](int row, int column) {
        for (int image = 0; image < samples; ++image)
          sum += first(x_at(image, row, column) + channel % channels) * second(y_at(image, position) + filter);
      });
    }
    return sum;
  }
};
