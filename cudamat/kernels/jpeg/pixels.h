// Turns samples into upright RGB pixels as libjpeg-turbo and Pillow do, and resizes them with Pillow's arithmetic.
#pragma once
#include "jpeg/plan.h"

namespace jpeg {

inline int clamped(int value, int maximum) { return smaller(larger(value, 0), maximum); }

inline bool has_failed(const Failure* failure) { return failure->in_codes | failure->in_range; }

struct Point {
  int x, y;
};

// Returns where a pixel of the upright image is stored, by the image's EXIF orientation.
inline Point stored_point(const Image& image, Point upright) {
  constexpr int FLIPS_X = 1 << 2 | 1 << 3 | 1 << 7 | 1 << 8, FLIPS_Y = 1 << 3 | 1 << 4 | 1 << 6 | 1 << 7;
  const int orientation = image.scan.orientation;
  const int x = orientation < 5 ? upright.x : upright.y, y = orientation < 5 ? upright.y : upright.x;
  return {FLIPS_X >> orientation & 1 ? image.width - 1 - x : x, FLIPS_Y >> orientation & 1 ? image.height - 1 - y : y};
}

// Returns a component's value at a stored pixel. Smoothing mixes the two nearest samples as 3 to 1, and alternates its
// rounding from pixel to pixel.
inline int upsample(const Plane& plane, Point at) {
  const int pitch = plane.blocks.width * plane.side, left = plane.blocks.left * plane.side;
  const int top = plane.blocks.top * plane.side, x = at.x >> plane.shift_x, y = at.y >> plane.shift_y;
  const auto sample = [&](int column, int row) -> int { return plane.samples[(row - top) * pitch + column - left]; };
  if (!plane.smooth_x && !plane.smooth_y) return sample(x, y);
  const int odd_x = at.x & 1, odd_y = at.y & 1;
  const int far_x = clamped(x + 2 * odd_x - 1, plane.width - 1), far_y = clamped(y + 2 * odd_y - 1, plane.height - 1);
  if (!plane.smooth_y) return (3 * sample(x, y) + sample(far_x, y) + 1 + odd_x) >> 2;
  const int near = 3 * sample(x, y) + sample(x, far_y);
  if (!plane.smooth_x) return (near + 1 + odd_y) >> 2;
  return (3 * near + 3 * sample(far_x, y) + sample(far_x, far_y) + 8 - odd_x) >> 4;
}

struct Colors {
  static constexpr int THREADS = 256, PIXELS_PER_THREAD = 4;

  static int groups(const Image& image) {
    return ceil_div(image.region.width * image.region.height, THREADS * PIXELS_PER_THREAD);
  }

  template <class Group> void run(Group group, const Image& image, int number, int) {
    if (has_failed(image.failure)) return;
    const Rectangle region = image.region;
    group.each([&](int thread) {
      const int first = number * THREADS * PIXELS_PER_THREAD + thread, count = region.width * region.height;
      u32 pixels[PIXELS_PER_THREAD];  // The stores come last, so that the image's fields are loaded only once.
#pragma unroll
      for (int i = 0; i < PIXELS_PER_THREAD; ++i) {
        const int position = smaller(first + i * THREADS, count - 1), row = position / region.width;
        pixels[i] =
            pixel_at(image, stored_point(image, {region.left + position - row * region.width, region.top + row}));
      }
#pragma unroll
      for (int i = 0; i < PIXELS_PER_THREAD; ++i)
        if (first + i * THREADS < count) image.pixels[first + i * THREADS] = pixels[i];
    });
  }

  static u32 pixel_at(const Image& image, Point at) {
    constexpr u32 GRAY = 0x010101;
    const int luma = upsample(image.planes[0], at);
    if (image.scan.components == 1) return luma * GRAY;
    const int cb = upsample(image.planes[1], at) - 128, cr = upsample(image.planes[2], at) - 128;
    const int red = clamped(luma + ((91881 * cr + 32768) >> 16), 255);
    const int green = clamped(luma + ((32768 - 22554 * cb - 46802 * cr) >> 16), 255);
    const int blue = clamped(luma + ((116130 * cb + 32768) >> 16), 255);
    if (image.to_gray) return ((19595 * red + 38470 * green + 7471 * blue + 32768) >> 16) * GRAY;
    return red | green << 8 | blue << 16;
  }
};

// Applies filter `i` to N lines of pixels, which start at `lines`. A line's pixels lie `stride` apart.
template <int N> inline void filter(Filters filters, int i, const u32* const* lines, int stride, u32* results) {
  constexpr int FRACTION_BITS = 22;
  int sums[N][3];
#pragma unroll
  for (int n = 0; n < 3 * N; ++n) sums[n / 3][n % 3] = 1 << (FRACTION_BITS - 1);
  const int* column = filters.table + i;
  for (int tap = 0, first = column[0], taps = column[filters.count]; tap < taps; ++tap) {
    const int weight = column[(2 + tap) * filters.count];
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const u32 pixel = lines[n][(first + tap) * stride];
#pragma unroll
      for (int band = 0; band < 3; ++band) sums[n][band] += int(pixel >> 8 * band & 255) * weight;
    }
  }
#pragma unroll
  for (int n = 0; n < N; ++n) {
    results[n] = 0;
#pragma unroll
    for (int band = 0; band < 3; ++band) results[n] |= clamped(sums[n][band] >> FRACTION_BITS, 255) << 8 * band;
  }
}

struct ResizeRows {
  static constexpr int THREADS = 256, ROWS_PER_THREAD = 4;

  static int groups(const View& view) {
    return ceil_div(ceil_div(view.rows, +ROWS_PER_THREAD) * view.x.count, +THREADS);
  }

  template <class Group> void run(Group group, const View& view, int number, int) {
    if (has_failed(view.failure)) return;
    group.each([&](int thread) {
      const int position = number * THREADS + thread, width = view.x.count, rows = view.rows;
      const int top = position / width * ROWS_PER_THREAD, x = position % width;
      if (top >= rows) return;
      const u32* lines[ROWS_PER_THREAD];
      u32 results[ROWS_PER_THREAD], *narrowed = view.narrowed;
#pragma unroll
      for (int i = 0; i < ROWS_PER_THREAD; ++i) lines[i] = view.pixels + smaller(top + i, rows - 1) * view.pitch;
      filter<ROWS_PER_THREAD>(view.x, x, lines, 1, results);
#pragma unroll
      for (int i = 0; i < ROWS_PER_THREAD; ++i)
        if (top + i < rows) narrowed[(top + i) * width + x] = results[i];
    });
  }
};

// A thread's pixels lie in one row, so they share a filter. They are a quarter of the row apart.
struct ResizeColumns {
  static constexpr int THREADS = 256, PIXELS_PER_THREAD = 4;

  static int threads_per_row(const View& view) { return ceil_div(view.width, +PIXELS_PER_THREAD); }
  static int groups(const View& view) { return ceil_div(threads_per_row(view) * view.height, +THREADS); }

  template <class Group> void run(Group group, const View& shared_view, int number, int) {
    const View view = shared_view;  // A store of bytes could alias the original.
    if (has_failed(view.failure)) return;
    group.each([&](int thread) {
      const int position = number * THREADS + thread, step = threads_per_row(view), area = view.width * view.height;
      const int row = position / step, first = position - row * step, y = row - view.top;
      if (row >= view.height) return;
      const bool has_row = u32(y) < u32(view.y.count);
      const auto x_at = [&](int column) { return (view.is_mirrored ? view.width - 1 - column : column) - view.left; };
      const u32* lines[PIXELS_PER_THREAD];
      u32 pixels[PIXELS_PER_THREAD] = {};
#pragma unroll
      for (int i = 0; i < PIXELS_PER_THREAD; ++i)
        lines[i] = view.narrowed + clamped(x_at(first + i * step), view.x.count - 1);
      if (has_row) filter<PIXELS_PER_THREAD>(view.y, y, lines, view.x.count, pixels);
#pragma unroll
      for (int i = 0; i < PIXELS_PER_THREAD; ++i) {
        const int column = first + i * step;
        const u32 pixel = has_row && u32(x_at(column)) < u32(view.x.count) ? pixels[i] : view.background * 0x010101;
        for (int band = 0; band < view.bands && column < view.width; ++band)
          view.out[band * area + row * view.width + column] = pixel >> 8 * (view.is_bgr ? 2 - band : band);
      }
    });
  }
};

}  // namespace jpeg
