// Response and contrast norm in Toronto ConvNet's layout, one strip of adjacent samples at a time.
#include <algorithm>

#include "matrix/matrix.hpp"
#include "norm/window_sums.h"

namespace {

constexpr i64 STRIP = 16;

// The `count` cells of one strip, [count][STRIP], and where they lie in the data.
struct Strip {
  i64 count, first, run, lanes;

  template <class Body> void for_each(Body body) const {
    for (i64 cell = 0; cell < count; ++cell)
#pragma omp simd
      for (i64 lane = 0; lane < lanes; ++lane) body(cell * STRIP + lane, first + cell * run + lane);
  }
};

// Sums the windows along one axis of `length` cells, `step` floats apart. As in window_sums.h, a sliding sum is a
// suffix of one chunk plus a prefix of the next, so its cost does not depend on `size`, and nothing is subtracted.
void sum_along(const float* values, float* sums, i64 length, i64 step, i64 size, bool blocked, bool backward) {
  const i64 before = blocked ? 0 : backward ? (size - 1) / 2 : size / 2;
  const auto add = [&](float* total, i64 i) {
    if (i >= 0 && i < length)
      for (i64 lane = 0; lane < STRIP; ++lane) total[lane] += values[i * step + lane];
  };
  for (i64 first = 0; first < length; first += size) {
    float suffix[STRIP] = {}, prefix[STRIP] = {};
    for (i64 i = first + size - 1; i >= first; --i) {
      add(suffix, i - before);
      if (i < length) std::copy_n(suffix, STRIP, sums + i * step);
    }
    for (i64 i = first + 1; i < smaller(first + size, length); ++i) {
      if (!blocked) add(prefix, i - before + size - 1);
      for (i64 lane = 0; lane < STRIP; ++lane)
        sums[i * step + lane] = blocked ? suffix[lane] : sums[i * step + lane] + prefix[lane];
    }
  }
}

// Replaces each cell by the sum of its window.
void sum_windows(const LocalNorm& op, float*& cells, float*& spare, bool backward) {
  const i64 line = op.width * STRIP;
  for (i64 y = 0; y < op.height; ++y)
    sum_along(cells + y * line, spare + y * line, op.width, STRIP, op.size_x, op.blocked, backward);
  if (op.size_y == 1) return std::swap(cells, spare);
  for (i64 x = 0; x < op.width; ++x)
    sum_along(spare + x * STRIP, cells + x * STRIP, op.height, line, op.size_y, false, backward);
}

// `power` returns a constant for the common value of 0.75, so that those loops are vectorized.
template <class Power> void normalize_strip(const LocalNorm op, const Strip strip, Power power) {
  const float *x = op.x.data, *m = op.m.data, *g = op.g.data, *known = op.known_denominators.data;
  float* const out = op.out;
  if (op.kind == WINDOW_TERMS)
    return strip.for_each([&](i64, i64 at) { out[at] = window_term(op, g[at], x[at], known[at]); });
  float *cells = scratch(2 * strip.count * STRIP), *spare = cells + strip.count * STRIP;
  if (strip.lanes < STRIP) std::fill_n(cells, strip.count * STRIP, 0.f);
  if (op.kind == BACKWARD) {
    strip.for_each([&](i64 i, i64 at) { cells[i] = x[at], out[at] = g[at] * inverse_power(known[at], power()); });
  } else {
    strip.for_each([&](i64 i, i64 at) { cells[i] = m[at] * m[at]; });
    sum_windows(op, cells, spare, false);
    strip.for_each([&](i64 i, i64) { cells[i] = op.min_div + op.add_scale * cells[i]; });
    if (op.denominators) strip.for_each([&](i64 i, i64 at) { op.denominators[at] = cells[i]; });
    if (op.kind != ACROSS_BACKWARD)
      return strip.for_each([&](i64 i, i64 at) { out[at] = x[at] * inverse_power(cells[i], power()); });
    strip.for_each([&](i64 i, i64 at) {
      const float factor = inverse_power(cells[i], power());
      out[at] = g[at] * factor, cells[i] = window_term(op, g[at], x[at] * factor, cells[i]);
    });
  }
  sum_windows(op, cells, spare, true);
  strip.for_each([&](i64 i, i64 at) { out[at] += m[at] * cells[i]; });
}

}  // namespace

void cpu::local_norm(const LocalNorm& op) {
  const i64 count = op.height * op.width, strips = ceil_div(op.run, STRIP);
  parallel_for(op.maps * strips, 16 * STRIP * count, [&](i64 first, i64 last) {
    for (i64 item = first; item < last; ++item) {
      const i64 lane = item % strips * STRIP;
      const Strip strip{count, item / strips * count * op.run + lane, op.run, smaller(STRIP, op.run - lane)};
      if (op.power == 0.75f) normalize_strip(op, strip, [] { return 0.75f; });
      else normalize_strip(op, strip, [&] { return op.power; });
    }
  });
}
