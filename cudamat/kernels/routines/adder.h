// Adder layers on images in Toronto ConvNet's layout. Each thread keeps a tile of sums, and reads the images in place.
// A tile that overhangs the filters or channels repeats the last one, and those results are not written. A tap in the
// padding reads the first pixel and discards it, so that no load waits for a branch.
#pragma once
#include "routines/geometry.h"

namespace routines {

constexpr int TILE_SAMPLES = 128, TILE_FILTERS = 8, TILE_CHANNELS = 4;  // Mirrors images/adder.py.

// The ranges of input and output channels that take part. Filters are [channel][ky][kx][filter].
struct ChannelRanges {
  i64 first_channel, channels, first_filter, filters;
};

// Run number `index` of SIZE items, out of `total` items.
template <int SIZE> struct Run {
  i64 first;
  int count;

  Run(i64 index, i64 total) : first(index * SIZE), count(smaller<i64>(total - first, SIZE)) {}
  i64 operator[](int i) const { return first + smaller(i, count - 1); }

  template <class Body> static void each(Body body) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) body(i);
  }
};

// Blends the totals of `Team::sweep` into `out`.
inline void blend_rows(Team team, int rows, const float (&totals)[Team::AT_ONCE], float* out, float keep) {
  const int count = ceil_div(rows - team.rank, int(team.size));
  team.repeat(count, [&](int i) { blend(out[team.rank + i * team.size], keep, totals[i]); });
}

// Runs with one team per run of filters, window, and run of samples, in that order.
inline void adder_outputs(Team team, const float* images, const float* weights, float* out, Geometry g,
                          ChannelRanges ranges, float keep) {
  const Place at = place_of(team.column, ceil_div<i64>(ranges.filters, TILE_FILTERS), g.x.count, g.y.count);
  const Run<TILE_FILTERS> filters(at.x, ranges.filters);
  const Run<TILE_SAMPLES> samples(at.t, g.samples);
  const int column = at.y, row = at.channel;
  const i64 pixel_step = g.pixel({0, 0, 1, 0}), weight_step = ranges.filters * g.x.kernel * g.y.kernel;
  float totals[TILE_FILTERS][Team::AT_ONCE];
  filters.each([&](int f) { team.sweep(samples.count, [&](int i, int) { totals[f][i] = 0; }); });
  for_each_place({0, int(g.x.kernel)}, {0, int(g.y.kernel)}, 0, {0, 1}, [&](Place tap) {
    const Place pixel{g.x.start(column) + tap.x, g.y.start(row) + tap.y, int(ranges.first_channel), 0};
    const bool is_inside = is_within(pixel.x, g.x.size) && is_within(pixel.y, g.y.size);
    const float* x = images + (is_inside ? g.pixel(pixel) + samples.first : 0);
    const float* w = weights + ranges.filters * (tap.x + g.x.kernel * tap.y);
#pragma unroll 2
    for (int channel = 0; channel < int(ranges.channels); ++channel, x += pixel_step, w += weight_step)
      filters.each([&](int f) {
        const float weight = w[filters[f]];
        team.sweep(samples.count, [&](int i, int n) {
          const float value = x[n];
          totals[f][i] -= fabsf((is_inside ? value : 0) - weight);
        });
      });
  });
  filters.each([&](int f) {
    const i64 to = g.window({column, row, int(ranges.first_filter + filters[f]), 0}) + samples.first;
    if (f < filters.count) blend_rows(team, samples.count, totals[f], out + to, keep);
  });
}
ROUTINE(adder_outputs);

// Runs with one team per run of channels, pixel, and run of samples, in that order.
inline void adder_image_gradient(Team team, const float* images, const float* hidden, const float* weights, float* out,
                                 Geometry g, ChannelRanges ranges, float keep) {
  const Place at = place_of(team.column, ceil_div<i64>(ranges.channels, TILE_CHANNELS), g.x.size, g.y.size);
  const Run<TILE_CHANNELS> channels(at.x, ranges.channels);
  const Run<TILE_SAMPLES> samples(at.t, g.samples);
  const int column = at.y, row = at.channel;
  const i64 hidden_step = g.window({0, 0, 1, 0}), weight_step = ranges.filters * g.x.kernel * g.y.kernel;
  const auto start = [&](int c) {
    return g.pixel({column, row, int(ranges.first_channel + channels[c]), 0}) + samples.first;
  };
  float x[TILE_CHANNELS][Team::AT_ONCE], totals[TILE_CHANNELS][Team::AT_ONCE];
  channels.each([&](int c) {
    team.sweep(samples.count, [&](int i, int n) { x[c][i] = images[start(c) + n], totals[c][i] = 0; });
  });
  for_each_place(g.x.windows_over(column), g.y.windows_over(row), ranges.first_filter, {0, 1}, [&](Place window) {
    const float* dy = hidden + g.window(window) + samples.first;
    const i64 tap = column - g.x.start(window.x) + g.x.kernel * (row - g.y.start(window.y));
    const float* w = weights + ranges.filters * tap;
#pragma unroll 4
    for (int f = 0; f < int(ranges.filters); ++f, dy += hidden_step)
      channels.each([&](int c) {
        const float weight = w[weight_step * channels[c] + f];
        team.sweep(samples.count,
                   [&](int i, int n) { totals[c][i] += dy[n] * smaller(larger(weight - x[c][i], -1.f), 1.f); });
      });
  });
  channels.each([&](int c) {
    if (c < channels.count) blend_rows(team, samples.count, totals[c], out + start(c), keep);
  });
}
ROUTINE(adder_image_gradient);

// The numbers of windows and samples that each partial filter gradient sums. Both fit in 32 bits.
struct Split {
  i64 windows, samples;
};

// Runs with one team per tap, run of channels, run of filters and split, in that order. `partials` holds one array like
// the filters per split. Each difference is taken before it is multiplied, which avoids cancellation when the images
// and filters are far from 0.
inline void adder_filter_gradient(Team team, const float* images, const float* hidden, const float* weights,
                                  float* partials, Geometry g, ChannelRanges ranges, Split split) {
  const Place tap = place_of(team.column, g.x.kernel, g.y.kernel, ceil_div<i64>(ranges.channels, TILE_CHANNELS));
  const i64 windows = g.x.count * g.y.count, weight_step = ranges.filters * g.x.kernel * g.y.kernel;
  const u32 filter_runs = ceil_div<i64>(ranges.filters, TILE_FILTERS), window_runs = ceil_div(windows, split.windows);
  const u32 part = u32(tap.t) / filter_runs;
  const Run<TILE_CHANNELS> channels(tap.channel, ranges.channels);
  const Run<TILE_FILTERS> filters(u32(tap.t) % filter_runs, ranges.filters);
  const i64 first_sample = part / window_runs * split.samples, first_window = part % window_runs * split.windows;
  const int samples = smaller(split.samples, g.samples - first_sample);
  const int last_window = smaller(first_window + split.windows, windows);
  const auto each = [&](auto body) { filters.each([&](int f) { channels.each([&](int c) { body(f, c); }); }); };
  const auto weight_at = [&](int f, int c) {
    return filters[f] + ranges.filters * (tap.x + g.x.kernel * tap.y) + weight_step * channels[c];
  };
  float w[TILE_FILTERS][TILE_CHANNELS], totals[TILE_FILTERS][TILE_CHANNELS][Team::LANES] = {};
  each([&](int f, int c) { w[f][c] = weights[weight_at(f, c)]; });
  const i64 pixel_step = g.pixel({0, 0, 1, 0}), hidden_step = g.window({0, 0, 1, 0});
  for (int window = first_window; window < last_window; ++window) {
    const int row = u32(window) / u32(g.x.count), column = window - row * int(g.x.count);
    const Place pixel{g.x.start(column) + tap.x, g.y.start(row) + tap.y, int(ranges.first_channel), 0};
    const bool is_inside = is_within(pixel.x, g.x.size) && is_within(pixel.y, g.y.size);
    const i64 x_start = (is_inside ? g.pixel(pixel) : 0) + first_sample;
    const i64 dy_start = g.window({column, row, int(ranges.first_filter), 0}) + first_sample;
    const float *x[TILE_CHANNELS], *dy[TILE_FILTERS];
    channels.each([&](int c) { x[c] = images + x_start + pixel_step * channels[c]; });
    filters.each([&](int f) { dy[f] = hidden + dy_start + hidden_step * filters[f]; });
#pragma unroll 4
    for (int n = team.rank; n < samples; n += team.size * Team::LANES)
      each([&](int f, int c) {
        const float *values = x[c] + n, *gradients = dy[f] + n;
        team.repeat(Team::LANES == 1 ? 1 : smaller(samples - n, Team::LANES), [&](int i) {
          const float value = values[i];
          totals[f][c][i] += gradients[i] * ((is_inside ? value : 0) - w[f][c]);
        });
      });
  }
  float* out = partials + part * weight_step * ranges.channels;
  each([&](int f, int c) {
    Team::Sum sum = 0;
    for (const float total : totals[f][c]) sum += total;
    sum = team.sum(sum);
    if (team.rank == 0 && f < filters.count && c < channels.count) out[weight_at(f, c)] = sum;
  });
}
ROUTINE(adder_filter_gradient);

// Replaces one sum of squares by the scale, which may be too small for a float.
inline void adaptive_scale(Cell, double* squares, float target_norm) {
  *squares = target_norm / larger(sqrt(*squares), 1e-12);
}
ROUTINE(adaptive_scale);

inline void adapt_length(Cell cell, Reusable x, const double* scale, float* out, float keep) {
  blend(out[cell.at], keep, x[cell.at] * *scale);
}
ROUTINE(adapt_length);

}  // namespace routines
