// Direct convolution. The output pixels fall into regions, within which the same filter taps lie inside the source. A
// region is one indirect GEMM of its pixels and its taps, so no work is spent on padding or on a stride's gaps.
#include <algorithm>
#include <utility>

#include "conv/direct_conv.hpp"
#include "conv/regions.hpp"

namespace {

// A block's part of the source and the result stays in the L2 cache, and a pass's steps stay in the L1 cache.
constexpr i64 BLOCK_FLOATS = 1 << 17, MIN_BLOCK_PIXELS = 256, PASS_FLOATS = 6 << 10, MAX_PASS_STEPS = 160;
constexpr i64 MAX_PARTIAL_SUMS = 1 << 24;

// The channels of the result that one kernel computes, and the first channel of the source that they read.
struct Panel {
  i64 column, width, channel;
  void (*multiply)(const IndirectGemm&);
};

// A thread's task is one split of the result's lines, counted through the batch, by one slice of the panels.
struct Partition {
  i64 splits, slices;
};
struct Task {
  i64 split, first_line, last_line, first_panel, last_panel;
};

// The filters are viewed as a matrix with a row for each tap and channel of a group, and a column per output channel.
struct Convolution {
  Images source, result;
  Window window;
  i64 channels, columns;  // of the source and of the result, in one group
  i64 depth, pitch;       // of that matrix
  i64 overhang = 0;       // how far the kernels read past the end of a row of b
  std::vector<Band> down, across;
  std::vector<Panel> panels;

  Convolution(Images source, Images result, Window w, int groups, bool is_backward)
      : source(source),
        result(result),
        window(w),
        channels(source.channels / groups),
        columns(result.channels / groups),
        depth(channels * w.height * w.width),
        pitch((ceil_div(result.channels, 16) | 1) * 16),  // An odd number of cache lines avoids cache conflicts.
        down(bands_along({w.height, w.stride_y, w.pad_y, w.dilation_y}, source.height, result.height, is_backward)),
        across(bands_along({w.width, w.stride_x, w.pad_x, w.dilation_x}, source.width, result.width, is_backward)) {
    const bool is_depthwise = channels == 1 && columns == 1;
    for (i64 column = 0; column < result.channels; column += panels.back().width) {
      const i64 left = is_depthwise ? result.channels - column : columns - column % columns;
      const IndirectKernel& kernel = kernel_for(left, !is_depthwise);
      panels.push_back({column, smaller<i64>(kernel.width, left), column / columns * channels,
                        is_depthwise ? kernel.depthwise : kernel.dense});
      overhang = larger(overhang, column + kernel.width - result.channels);
    }
  }

  i64 lines() const { return i64(result.count) * result.height; }

  // Returns the partition among threads whose largest task is cheapest. Loading a filter costs about as much as
  // applying it to 64 pixels, and loading a window about as much as applying 16 filters.
  Partition best_partition(i64 max_splits) const {
    Partition best{1, 1};
    double min_cost = INFINITY;
    for (i64 slices = 1, count = panels.size(); slices <= smaller<i64>(count, thread_count); ++slices) {
      const i64 splits = larger<i64>(smaller(smaller(lines(), max_splits), thread_count / slices), 1);
      const i64 width = smaller<i64>(ceil_div(count, slices) * panels[0].width, result.channels);
      const double cost = (ceil_div(lines(), splits) * result.width + 64.0) * (width + 16);
      if (cost < min_cost) min_cost = cost, best = {splits, slices};
    }
    return best;
  }

  template <class Body> void for_each_task(Partition partition, const Body& body) const {
    const i64 count = panels.size(), splits = partition.splits, slices = partition.slices;
    const i64 cost = result.pixels() / splits * (depth * result.channels / slices / 16 + 1);
    parallel_for(splits * slices, cost, [&](i64 first, i64 last) {
      for (i64 task = first; task < last; ++task) {
        const i64 split = task / slices, slice = task % slices;
        body(Task{split, lines() * split / splits, lines() * (split + 1) / splits, count * slice / slices,
                  count * (slice + 1) / slices});
      }
    });
  }

  // Splits the task into blocks. Calls visit(pixels, taps) on each region of a block, and then finish(block).
  template <class Visit, class Finish> void for_each_region(Task task, Visit visit, Finish finish) const {
    const i64 fitting = BLOCK_FLOATS * result.height / (source.sample_size() + result.sample_size());
    const i64 count = task.last_line - task.first_line;
    const i64 blocks = ceil_div(count, larger(fitting, ceil_div<i64>(MIN_BLOCK_PIXELS, result.width)));
    Table pixels, taps;
    for (i64 i = 0; i < blocks; ++i) {
      Task block = task;
      block.first_line += count * i / blocks, block.last_line = task.first_line + count * (i + 1) / blocks;
      for (const Band& y : down)
        for (const Band& x : across) {
          list_pixels(y, x, block, pixels);
          if (pixels.empty()) break;
          list_taps(y, x, taps);
          visit(pixels, taps);
        }
      finish(block);
    }
  }

  void list_pixels(const Band& y, const Band& x, Task block, Table& pixels) const {
    pixels.clear();
    for (i64 image = block.first_line / result.height; image * result.height < block.last_line; ++image)
      for (const Offsets& row : y.positions) {
        const i64 line = image * result.height + row.other, source_line = image * source.height + row.a;
        if (line < block.first_line || line >= block.last_line) continue;
        pixels.resize(pixels.size() + x.positions.size());
        std::transform(x.positions.begin(), x.positions.end(), pixels.end() - x.positions.size(), [&](Offsets column) {
          return Offsets{(source_line * source.width + column.a) * source.channels,
                         (line * result.width + column.other) * result.channels};
        });
      }
  }

  void list_taps(const Band& y, const Band& x, Table& taps) const {
    taps.resize(y.taps.size() * x.taps.size() * channels);
    Offsets* next = taps.data();
    for (const Offsets& row : y.taps)
      for (const Offsets& column : x.taps) {
        const i64 a = (row.a * source.width + column.a) * source.channels;
        const i64 first = (row.other * window.width + column.other) * channels;
        for (i64 channel = 0, count = channels, step = pitch; channel < count; ++channel)
          *next++ = {a + channel, (first + channel) * step};
      }
  }

  // Computes the task's panels of the GEMM of the source and b.
  void multiply(Task task, const Table& rows, const Table& steps, const float* b, float* c, bool adds_to_c) const {
    const i64 count = steps.size(), max_steps = smaller(MAX_PASS_STEPS, PASS_FLOATS / panels[0].width);
    const i64 passes = larger<i64>(ceil_div(count, max_steps), 1);
    for (i64 pass = 0; pass < passes; ++pass) {
      const i64 first = count * pass / passes, last = count * (pass + 1) / passes;
      for (i64 i = task.first_panel; i < task.last_panel; ++i) {
        const Panel& panel = panels[i];
        panel.multiply({source.data + panel.channel, b + panel.column, c + panel.column, rows.data(),
                        steps.data() + first, i64(rows.size()), last - first, panel.width, adds_to_c || pass > 0});
      }
    }
  }

  void apply(const float* matrix, const Output& out) const {
    const auto finish = [&](Task block) {
      const Panel &first = panels[block.first_panel], &last = panels[block.last_panel - 1];
      finish_tile(out, out.channels, block.first_line * out.width, (block.last_line - block.first_line) * out.width,
                  first.column, last.column + last.width - first.column);
    };
    for_each_task(best_partition(thread_count), [&](Task task) {
      for_each_region(
          task, [&](const Table& pixels, const Table& taps) { multiply(task, pixels, taps, matrix, out.data, false); },
          finish);
    });
  }
};

}  // namespace

void direct::forward(Images x, Images filters, const Output& y, Window window) {
  const Convolution conv(x, y, window, x.channels / filters.channels, false);
  float* matrix = scratch(conv.depth * conv.pitch + conv.overhang);
  parallel_for(conv.depth, 4 * filters.count, [&](i64 first, i64 last) {
    transpose(filters.data + first, conv.depth, matrix + first * conv.pitch, conv.pitch, filters.count, last - first);
  });
  conv.apply(matrix, y);
}

void direct::input_gradient(Images dy, Images filters, const Output& dx, Window window) {
  const int groups = dx.channels / filters.channels;
  const Convolution conv(dy, dx, window, groups, true);
  float* matrix = scratch(conv.depth * conv.pitch + conv.overhang);
  parallel_for(conv.depth, dx.channels, [&](i64 first, i64 last) {
    for (i64 row = first; row < last; ++row)
      for (i64 group = 0, tap = row / conv.channels, filter = row % conv.channels; group < groups; ++group)
        std::copy_n(filters.at(group * conv.channels + filter, 0, tap), conv.columns,
                    matrix + row * conv.pitch + group * conv.columns);
  });
  conv.apply(matrix, dx);
}

// Taps and pixels swap roles in the GEMM. Each split of the lines has its own partial sums, which are added in order.
void direct::weight_gradient(Images x, Images dy, const Output& dw, Window window) {
  const Convolution conv(x, dy, window, x.channels / dw.channels, false);
  const i64 size = conv.depth * conv.pitch, dy_size = dy.pixels() * dy.channels;
  const Partition partition = conv.best_partition(MAX_PARTIAL_SUMS / size);
  const i64 splits = partition.splits;
  float* partials = scratch(splits * size + (conv.overhang ? dy_size + conv.overhang : 0));
  if (conv.overhang) {  // The kernels would read past the end of dy, so it is copied.
    const float* original = std::exchange(dy.data, partials + splits * size);
    parallel_for(dy_size, 1,
                 [&](i64 first, i64 last) { std::copy_n(original + first, last - first, dy.data + first); });
  }
  conv.for_each_task(partition, [&](Task task) {
    float* sums = partials + task.split * size;
    const Panel &first = conv.panels[task.first_panel], &last = conv.panels[task.last_panel - 1];
    for (float* row = sums; row < sums + size; row += conv.pitch)
      std::fill(row + first.column, row + last.column + last.width, 0.f);
    conv.for_each_region(
        task, [&](const Table& pixels, const Table& taps) { conv.multiply(task, taps, pixels, dy.data, sums, true); },
        [](Task) {});
  });
  parallel_for(conv.depth, (splits + 4) * dw.count, [&](i64 first, i64 last) {
    for (i64 row = first; row < last; ++row)
      for (i64 split = 1; split < splits; ++split)
        for (i64 i = row * conv.pitch; i < row * conv.pitch + dw.count; ++i) partials[i] += partials[split * size + i];
    transpose(partials + first * conv.pitch, conv.pitch, dw.data + first, conv.depth, last - first, dw.count);
    finish_tile(dw, conv.depth, 0, dw.count, first, last - first);
  });
}
