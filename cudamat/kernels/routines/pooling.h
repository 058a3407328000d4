// Pooling in Toronto ConvNet's layout, with one team per pixel or window of each channel. Windows are clipped.
#pragma once
#include "routines/geometry.h"

namespace routines {

template <class Visit> inline void for_each_pixel(const Geometry& g, Place window, Visit visit) {
  for_each_place(g.x.pixels_of(window.x), g.y.pixels_of(window.y), window.channel, g.t.pixels_of(window.t), visit);
}

template <class Visit> inline void for_each_window(const Geometry& g, Place pixel, Visit visit) {
  for_each_place(g.x.windows_over(pixel.x), g.y.windows_over(pixel.y), pixel.channel, g.t.windows_over(pixel.t), visit);
}

// Returns the window's area, but at least 1, so that a window that lies wholly in the padding has a mean of 0.
inline float area_of(const Geometry& g, Place window) {
  const auto length = [](Range range) { return float(range.last - range.first); };
  const float face = length(g.x.pixels_of(window.x)) * length(g.y.pixels_of(window.y));
  return larger(face * length(g.t.pixels_of(window.t)), 1.f);
}

// Folds step(total, image index, output index) over the pixels of this team's window.
template <class Total = float, class Step, class Finish>
inline void fold_window(Team team, const Geometry& g, float start, Step step, Finish finish) {
  const Place window = place_of(team.column, g.x.count, g.y.count, g.channels);
  const i64 own = g.samples * team.column;
  team.fold<Total>(
      g.samples, start,
      [&](auto take) {
        for_each_pixel(g, window, [&](Place pixel) {
          const i64 from = g.pixel(pixel);
          take([&](Total total, i64 n) { return step(total, from + n, own + n); });
        });
      },
      [&](i64 n, Total total) { finish(own + n, total, window); });
}

inline void max_pool(Team team, const float* images, float* out, Geometry g) {
  fold_window(
      team, g, -2e38f, [&](float top, i64 at, i64) { return larger(top, images[at]); },
      [&](i64 at, float top, Place) { out[at] = top; });
}
ROUTINE(max_pool);

template <class Total> inline void average_window(Team team, const float* images, float* out, const Geometry& g) {
  fold_window<Total>(
      team, g, 0, [&](Total sum, i64 at, i64) { return sum + images[at]; },
      [&](i64 at, Total sum, Place window) { out[at] = sum / area_of(g, window); });
}

inline void average_pool(Team team, const float* images, float* out, Geometry g) {
  average_window<float>(team, images, out, g);
}
ROUTINE(average_pool);

inline void average_pool_in_float64(Team team, const float* images, float* out, Geometry g) {
  average_window<double>(team, images, out, g);
}
ROUTINE(average_pool_in_float64);

inline void max_pool_tangent(Team team, const float* images, const float* tangents, const float* maxes, float* out,
                             Geometry g, float keep) {
  fold_window(
      team, g, 0, [&](float sum, i64 at, i64 own) { return sum + (images[at] == maxes[own] ? tangents[at] : 0); },
      [&](i64 at, float sum, Place) { blend(out[at], keep, sum); });
}
ROUTINE(max_pool_tangent);

// Computes a max pool's gradient or, if `images` and `maxes` are null, an average pool's.
inline void pool_gradient(Team team, const float* images, const float* maxes, const float* gradients, float* out,
                          Geometry g, float keep) {
  const Place pixel = place_of(team.column, g.x.size, g.y.size, g.channels);
  const i64 own = g.samples * team.column;
  team.fold(
      g.samples, 0,
      [&](auto take) {
        for_each_window(g, pixel, [&](Place window) {
          const i64 from = g.window(window);
          if (images) {
            take([&](float sum, i64 n) {
              const float gradient = gradients[from + n];
              return sum + (images[own + n] == maxes[from + n] ? gradient : 0);
            });
          } else {
            const float inverse_area = 1 / area_of(g, window);
            take([&](float sum, i64 n) { return sum + inverse_area * gradients[from + n]; });
          }
        });
      },
      [&](i64 n, float sum) { blend(out[own + n], keep, sum); });
}
ROUTINE(pool_gradient);

// Computes the derivative of cross-map response norm in the direction `tangents`. Runs over positions and channels.
inline void response_norm_tangent(Cell cell, const float* x, const float* tangents, float* out, i64 run, i64 channels,
                                  i64 size, i64 blocked, float add_scale, float power) {
  const i64 first = blocked ? cell.column / size * size : cell.column - size / 2;
  float squares = 0, products = 0;
  for (i64 channel = larger(first, 0ll); channel < smaller(first + size, channels); ++channel) {
    const i64 at = cell.row + run * channel;
    squares += x[at] * x[at], products += x[at] * tangents[at];
  }
  const float denominator = 1 + add_scale * squares;
  const float window_gradient = 2 * add_scale * power * x[cell.at] * products / denominator;
  out[cell.at] = powf(denominator, -power) * (tangents[cell.at] - window_gradient);
}
ROUTINE(response_norm_tangent);

}  // namespace routines
