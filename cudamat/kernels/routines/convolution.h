// im2col and col2im for images in Toronto ConvNet's layout, which turn a convolution into a matmul.
#pragma once
#include "routines/geometry.h"

namespace routines {

// Some rows of the windows of one frame, on some channels. Their im2col matrix is
// [kt][channel][ky][kx][row][x][sample].
struct Band {
  i64 frame, first_row, rows, first_channel, channels;
};

// Runs with one team per tap of each window.
inline void im2col(Team team, const float* images, float* patches, Geometry g, Band band) {
  const u32 windows = g.x.count * band.rows, tap_number = u32(team.column) / windows;
  const u32 window = u32(team.column) - tap_number * windows, row = window / u32(g.x.count);
  const Place tap = place_of(tap_number, g.x.kernel, g.y.kernel, band.channels);
  const Place pixel{g.x.start(window - row * u32(g.x.count)) + tap.x, g.y.start(band.first_row + row) + tap.y,
                    int(band.first_channel) + tap.channel, g.t.start(band.frame) + tap.t};
  const bool is_inside = is_within(pixel.x, g.x.size) && is_within(pixel.y, g.y.size) && is_within(pixel.t, g.t.size);
  const i64 from = g.pixel(pixel), to = g.samples * team.column;
  team.fold(
      g.samples, 0,
      [&](auto take) {
        if (is_inside) take([&](float, i64 n) { return images[from + n]; });
      },
      [&](i64 n, float value) { patches[to + n] = value; });
}
ROUTINE(im2col);

// Adds the im2col values to the pixels that they came from. Runs with one team per pixel of `lines` rows from `top`.
inline void col2im(Team team, const float* patches, float* images, Geometry g, Band band, i64 top, i64 lines) {
  const Place at = place_of(team.column, g.x.size, lines, band.channels);
  const Place pixel{at.x, int(top) + at.y, int(band.first_channel) + at.channel, g.t.start(band.frame) + at.t};
  if (!is_within(pixel.t, g.t.size)) return;
  const Range over = g.y.windows_over(pixel.y);
  const Range rows{larger<int>(over.first, band.first_row), smaller<int>(over.last, band.first_row + band.rows)};
  const i64 map = at.channel + band.channels * at.t, to = g.pixel(pixel);
  team.fold(
      g.samples, 0,
      [&](auto take) {
        for_each_place(g.x.windows_over(pixel.x), rows, 0, {0, 1}, [&](Place window) {
          const i64 tap =
              pixel.x - g.x.start(window.x) + g.x.kernel * (pixel.y - g.y.start(window.y) + g.y.kernel * map);
          const i64 from = g.samples * (window.x + g.x.count * (window.y - band.first_row + band.rows * tap));
          take([&](float sum, i64 n) { return sum + patches[from + n]; });
        });
      },
      [&](i64 n, float sum) { images[to + n] += sum; });
}
ROUTINE(col2im);

// Runs with one team per row of windows, channel and tap, in that order. `hidden` starts at the output channel that is
// paired with the first input channel.
inline void tap_products(Team team, const float* images, const float* hidden, float* out, Geometry g, Band band) {
  const Place at = place_of(team.column, g.y.count, band.channels, g.x.kernel);
  const int row = at.x, channel = at.y, y = g.y.start(row) + at.t;
  Team::Sum sum = 0;
  for (int column = 0; column < g.x.count && is_within(y, g.y.size); ++column) {
    const int x = g.x.start(column) + at.channel;
    if (!is_within(x, g.x.size)) continue;
    const float* pixel = images + g.pixel({x, y, int(band.first_channel) + channel, 0});
    const float* window = hidden + g.window({column, row, channel, 0});
    for (i64 n = team.rank; n < g.samples; n += team.size) sum += pixel[n] * window[n];
  }
  sum = team.sum(sum);
  if (team.rank == 0) out[team.column] = sum;
}
ROUTINE(tap_products);

}  // namespace routines
