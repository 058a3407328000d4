// Depthwise convolution. A tile is one vector of channels of several pixels of a line. With a common window, it loads
// each value of the source once, and adds it to every pixel whose window holds it.
#include "conv/depthwise.hpp"

#include <algorithm>

#include "conv/direct_conv.hpp"
#include "conv/tile_epilogue.hpp"

namespace {

constexpr int TILE_PIXELS = 8;
constexpr i64 SLICE_CHANNELS = 16;  // Threads divide the channels at multiples of this, which is the widest vector.

// One line of the result, within a range of channels.
struct Line {
  const float *x, *filters;  // These are at the first row of the window that lies within the image.
  float* y;                  // This is the whole result, and the line starts at `start`.
  i64 start, window_rows, first_channel, last_channel;
};

struct Depthwise {
  packed::Stage stage;
  TileEpilogue epilogue = TileEpilogue::take_from(stage.y);

  // Adds TAPS adjacent taps of a row of the window to each pixel. The tile reads the columns that are `spacing` apart
  // from `left` on, skips those outside [0, right), and moves by STRIDE of them from pixel to pixel.
  template <int LANES, int TAPS, int STRIDE>
  INLINED void add_taps(typename Floats<LANES>::Vector (&sums)[TILE_PIXELS][1], const float* x, const float* filters,
                        i64 left, i64 spacing, i64 right) const {
    using Vector = typename Floats<LANES>::Vector;
    const i64 channels = stage.x.channels;
    Vector weights[TAPS];
    UNROLLED
    for (int tap = 0; tap < TAPS; ++tap) weights[tap] = *vector_at<LANES>(filters + tap * channels);
    UNROLLED
    for (int i = 0; i < (TILE_PIXELS - 1) * STRIDE + TAPS; ++i) {
      const i64 column = left + i * spacing;
      if (u64(column) >= u64(right)) continue;
      const Vector values = *vector_at<LANES>(x + column * channels);
      UNROLLED
      for (int tap = 0; tap < TAPS; ++tap)
        if (i >= tap && (i - tap) % STRIDE == 0 && (i - tap) / STRIDE < TILE_PIXELS)
          sums[(i - tap) / STRIDE][0] += values * weights[tap];
    }
  }

  // WIDTH and STRIDE are the window's, or 0 for any window.
  template <int LANES, int WIDTH, int STRIDE> INLINED void convolve(const Line line) const {
    using Vector = typename Floats<LANES>::Vector;
    const Window window = stage.window;
    const i64 channels = stage.x.channels, width = stage.y.width, right = stage.x.width;
    const i64 row_step = window.dilation_y * right * channels;
    for (i64 first = 0; first < width; first += TILE_PIXELS) {
      const i64 left = first * window.stride_x - window.pad_x;
      i64 starts[TILE_PIXELS];
      for (int i = 0; i < TILE_PIXELS; ++i) starts[i] = line.start + smaller(first + i, width - 1) * channels;
      for_each_vector<LANES>(line.first_channel, line.last_channel, [&](i64 channel) {
        const float *x = line.x + channel, *filters = line.filters + channel;
        Vector sums[TILE_PIXELS][1] = {};
        for (i64 row = 0; row < line.window_rows; ++row, x += row_step, filters += window.width * channels) {
          if constexpr (WIDTH > 0) add_taps<LANES, WIDTH, STRIDE>(sums, x, filters, left, 1, right);
          else
            for (i64 tap = 0; tap < window.width; ++tap)
              add_taps<LANES, 1, 1>(sums, x, filters + tap * channels, left + tap * window.dilation_x, window.stride_x,
                                    right);
        }
        epilogue.apply<LANES>(sums, starts, {channel});
        UNROLLED
        for (int i = TILE_PIXELS - 1; i >= 0;
             --i)  // Pixels past the end land on the last one, which then overwrites them.
          *vector_at<LANES>(line.y + starts[i] + channel) = sums[i][0];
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
};

}  // namespace

// Threads divide the lines or, if those are few, the channels too.
void depthwise::forward(const packed::Stage& stage) {
  constexpr i64 MIN_TASK_LINES = 7;
  const Depthwise conv{stage};
  const i64 lines = i64(stage.y.count) * stage.y.height, channels = stage.y.channels;
  const i64 units = larger<i64>(channels / SLICE_CHANNELS, 1);
  const i64 slices = smaller(units, ceil_div<i64>(thread_count, larger<i64>(lines / MIN_TASK_LINES, 1)));
  const i64 blocks = smaller(lines, ceil_div<i64>(thread_count, slices));
  const i64 cost = stage.y.pixels() * channels * stage.window.height * stage.window.width / (blocks * slices);
  const auto edge = [&](i64 slice) { return slice == slices ? channels : units * slice / slices * SLICE_CHANNELS; };
  parallel_tasks(blocks * slices, cost, [&](i64 task) {
    const i64 block = task / slices, slice = task % slices;
    conv.compute(stage.x.data, stage.y.data, lines * block / blocks, lines * (block + 1) / blocks, edge(slice),
                 edge(slice + 1));
  });
}

packed::PixelRange depthwise::pixel_range(const packed::Stage& stage) {
  return [conv = Depthwise{stage}](const float* x, float* y, i64 first, i64 last) {
    const Output& out = conv.stage.y;
    const auto compute = [&](i64 from, i64 to) { conv.compute(x, y, from, to, 0, out.channels); };
    run_range(compute, first / out.width, last / out.width);
  };
}
