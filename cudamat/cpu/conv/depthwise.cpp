// Depthwise convolution. A tile is one vector of channels of several pixels of a line. With a common window, it loads
// each value of the source once, and adds it to every pixel whose window holds it.
#include "conv/depthwise.hpp"

#include <algorithm>

#include "conv/direct_conv.hpp"
#include "conv/tile_epilogue.hpp"

namespace {

constexpr int TILE_PIXELS = 8;
constexpr i64 MIN_TASK_LINES = 7;
constexpr i64 SLICE_CHANNELS = 16;  // Threads divide the channels at multiples of this, which is the widest vector.

// A tile reads this many columns of the source.
template <int TAPS, int STRIDE> constexpr int TILE_SPAN = (TILE_PIXELS - 1) * STRIDE + TAPS;

// Returns a bit for each of `count` columns, `spacing` apart from `left` on, which is set if it lies in [0, right).
inline u32 columns_inside(i64 left, i64 spacing, int count, i64 right) {
  if (left >= 0 && left + (count - 1) * spacing < right) return ~0u;
  u32 mask = 0;
  for (int i = 0; i < count; ++i) mask |= u32(u64(left + i * spacing) < u64(right)) << i;
  return mask;
}

// Hides a value from the compiler, which would otherwise compute all that follows from it early, and spill that.
template <class T> INLINED void keep_in_register([[maybe_unused]] T& value) {
#ifdef __GNUC__
  asm volatile("" : "+r"(value));
#endif
}

// One line of the result, within a range of channels.
struct Line {
  const float *x, *filters;  // These are at the first row of the window that lies within the image.
  float* y;                  // This is the whole result, and the line starts at `start`.
  i64 start, window_rows, first_channel, last_channel;
};

struct Depthwise {
  packed::Stage stage;
  TileEpilogue epilogue = TileEpilogue::take_from(stage.y);

  // Adds TAPS adjacent taps of a row of the window to each pixel. The tile reads the columns that are `step` floats
  // apart from `x` on, if their bit in `mask` is set, and moves by STRIDE of them from pixel to pixel.
  template <int LANES, int TAPS, int STRIDE>
  static INLINED void add_taps(typename Floats<LANES>::Vector (&sums)[TILE_PIXELS][1], const float* x, i64 step,
                               u32 mask, const float* filters, i64 channels) {
    typename Floats<LANES>::Vector weights[TAPS];
    keep_in_register(mask);
    UNROLLED
    for (int tap = 0; tap < TAPS; ++tap) weights[tap] = *vector_at<LANES>(filters + tap * channels);
    UNROLLED
    for (int i = 0; i < TILE_SPAN<TAPS, STRIDE>; ++i, x += step) {
      keep_in_register(x);
      if (!(mask & 1 << i)) continue;
      const typename Floats<LANES>::Vector values = *vector_at<LANES>(x);
      UNROLLED
      for (int tap = 0; tap < TAPS; ++tap)
        if (i >= tap && (i - tap) % STRIDE == 0 && (i - tap) / STRIDE < TILE_PIXELS)
          sums[(i - tap) / STRIDE][0] += values * weights[tap];
    }
  }

  // WIDTH and STRIDE are the window's, or 0 for any window.
  template <int LANES, int WIDTH, int STRIDE> INLINED void convolve(const Line line) const {
    const Window window = stage.window;
    const i64 channels = stage.x.channels, width = stage.y.width, right = stage.x.width;
    const i64 row_step = window.dilation_y * right * channels;
    for (i64 first = 0; first < width; first += TILE_PIXELS) {
      const i64 left = first * window.stride_x - window.pad_x, pixels = width - first;
      const u32 mask = columns_inside(left, 1, TILE_SPAN<WIDTH, STRIDE>, right);
      for_each_vector<LANES>(line.first_channel, line.last_channel, [&](i64 channel) {
        const float *x = line.x + left * channels + channel, *filters = line.filters + channel;
        typename Floats<LANES>::Vector sums[TILE_PIXELS][1] = {};
        for (i64 row = 0; row < line.window_rows; ++row, x += row_step, filters += window.width * channels) {
          if constexpr (WIDTH > 0) add_taps<LANES, WIDTH, STRIDE>(sums, x, channels, mask, filters, channels);
          else
            for (i64 tap = 0, shift = 0; tap < window.width; ++tap, shift += window.dilation_x)
              add_taps<LANES, 1, 1>(sums, x + shift * channels, window.stride_x * channels,
                                    columns_inside(left + shift, window.stride_x, TILE_PIXELS, right),
                                    filters + tap * channels, channels);
        }
        const i64 start = line.start + first * channels;
        epilogue.apply<LANES>(sums, [&](int i) { return start + smaller<i64>(i, pixels - 1) * channels; }, {channel});
        float* y = line.y + start + channel;
        UNROLLED
        for (int i = 0; i < TILE_PIXELS; ++i, y += channels) {
          keep_in_register(y);
          if (i < pixels) *vector_at<LANES>(y) = sums[i][0];
        }
      });
    }
  }

  template <int WIDTH, int STRIDE> bool convolve_if_suited(const Line& line) const {
    const Window& window = stage.window;
    if (WIDTH && (window.width != WIDTH || window.stride_x != STRIDE || window.dilation_x != 1)) return false;
    with_vectors([&](auto lanes) { convolve<lanes(), WIDTH, STRIDE>(line); }, stage.x.channels);
    return true;
  }

  template <int LANES> INLINED void sum_pixels(const Line line, float* sums) const {
    const i64 channels = stage.y.channels, width = stage.y.width;
    for_each_vector<LANES>(line.first_channel, line.last_channel, [&](i64 channel) {
      typename Floats<LANES>::Vector sum = {};
      for (i64 i = 0; i < width; ++i) sum += *vector_at<LANES>(line.y + line.start + i * channels + channel);
      *vector_at<LANES>(sums + channel) = sum;
    });
  }

  // Lines are numbered through the batch. `x` and `y` take the place of the operands' own data.
  void compute(const float* x, float* y, i64 first_line, i64 last_line, i64 first_channel, i64 last_channel) const {
    [[maybe_unused]] const FlushDenormals flushing{};
    const Window& window = stage.window;
    const Output out = stage.y.moved_to(y);
    const i64 channels = out.channels, dilation = window.dilation_y;
    for (i64 number = first_line; number < last_line; ++number) {
      const i64 image = number / out.height, top = number % out.height * window.stride_y - window.pad_y;
      const i64 first_row = ceil_div(larger<i64>(-top, 0), dilation);
      const i64 last_row = smaller<i64>(ceil_div(larger<i64>(stage.x.height - top, 0), dilation), window.height);
      const Line line{x + (image * stage.x.height + top + first_row * dilation) * stage.x.width * channels,
                      stage.packed + first_row * window.width * channels,
                      y,
                      number * out.width * channels,
                      last_row - first_row,
                      first_channel,
                      last_channel};
      convolve_if_suited<3, 1>(line) || convolve_if_suited<3, 2>(line) || convolve_if_suited<5, 1>(line) ||
          convolve_if_suited<5, 2>(line) || convolve_if_suited<7, 1>(line) || convolve_if_suited<0, 0>(line);
      finish_tile(out, channels, number * out.width, out.width, first_channel, last_channel - first_channel);
      if (stage.line_sums)
        with_vectors([&](auto lanes) { sum_pixels<lanes()>(line, stage.line_sums + number * channels); }, channels);
    }
  }

  // Threads divide the lines or, if those are few, the channels too.
  void run() const {
    const i64 lines = i64(stage.y.count) * stage.y.height, channels = stage.y.channels;
    const i64 units = larger<i64>(channels / SLICE_CHANNELS, 1);
    const i64 slices = smaller(units, ceil_div<i64>(thread_count, larger<i64>(lines / MIN_TASK_LINES, 1)));
    const i64 blocks = smaller(lines, larger<i64>(thread_count / slices, 1));
    const i64 cost = stage.y.pixels() * channels * stage.window.height * stage.window.width / (blocks * slices);
    const auto edge = [&](i64 slice) { return slice == slices ? channels : units * slice / slices * SLICE_CHANNELS; };
    parallel_tasks(blocks * slices, cost / 4, [&](i64 task) {
      const i64 block = task / slices, slice = task % slices;
      compute(stage.x.data, stage.y.data, lines * block / blocks, lines * (block + 1) / blocks, edge(slice),
              edge(slice + 1));
    });
  }
};

}  // namespace

packed::Job depthwise::job(const packed::Stage& stage) {
  return [conv = Depthwise{stage}] { conv.run(); };
}

packed::PixelRange depthwise::pixel_range(const packed::Stage& stage) {
  return [conv = Depthwise{stage}](const float* x, float* y, i64 first, i64 last) {
    const Output& out = conv.stage.y;
    const auto compute = [&](i64 from, i64 to) { conv.compute(x, y, from, to, 0, out.channels); };
    run_range(compute, first / out.width, last / out.width);
  };
}
