// Convolution. A plain matmul goes to the BLAS, and everything else to direct_conv.cpp.
#include <algorithm>

#include "conv/conv.hpp"
#include "conv/direct_conv.hpp"

namespace {

constexpr i64 BLOCK_POINTS = 256, MAX_PARTIAL_SUMS = 1 << 24;

// Returns whether x already is its own im2col matrix, as for a fully connected layer or a 1x1 filter.
bool is_matmul(Images x, Images filters, Images y, Window window) {
  const bool whole = window.height == x.height && window.width == x.width && y.height * y.width == 1;
  const bool single = window.height * window.width == 1 && window.stride_y == 1 && window.stride_x == 1 &&
                      y.height == x.height && y.width == x.width;
  const bool is_dense = filters.channels == x.channels && window.dilation_y == 1 && window.dilation_x == 1;
  return (whole || single) && is_dense && window.pad_y == 0 && window.pad_x == 0;
}

// Computes out (rows x columns) = a * b, and applies the epilogue.
void matmul_tiles(MatrixView a, MatrixView b, const Output& out, i64 rows, i64 columns, i64 depth) {
  for_each_tile(rows, columns, depth, BLOCK_POINTS, [&](i64 row, i64 height, i64 column, i64 width) {
    matmul(a.from(row, 0), b.from(0, column), out.data + row * columns + column, columns, height, width, depth);
    finish_tile(out, columns, row, height, column, width);
  });
}

// Adds the `count` arrays in `partials` to `out`, and applies the epilogue.
void reduce_partials(const std::vector<float>& partials, i64 count, const Output& out) {
  const i64 size = out.pixels() * out.channels;
  parallel_for(size, count + 1, [&](i64 first, i64 last) {
    for (i64 part = 0; part < count; ++part)
      for (i64 i = first; i < last; ++i) out.data[i] += partials[part * size + i];
    out.finish(first, last - first);
  });
}

}  // namespace

void cpu::conv_forward(Images x, Images filters, const Output& y, Window window) {
  if (!is_matmul(x, filters, y, window)) return direct::forward(x, filters, y, window);
  const i64 depth = filters.sample_size();
  matmul_tiles({x.data, depth}, {filters.data, depth, true}, y, y.pixels(), y.channels, depth);
}

void cpu::conv_input_gradient(Images dy, Images filters, const Output& dx, Window window) {
  if (!is_matmul(dx, filters, dy, window)) return direct::input_gradient(dy, filters, dx, window);
  const i64 depth = filters.sample_size();
  matmul_tiles({dy.data, dy.channels}, {filters.data, depth}, dx, dy.pixels(), depth, dy.channels);
}

// Threads split the points, each with its own partial sums. If those would be too large, they split the filters too.
void cpu::conv_weight_gradient(Images x, Images dy, const Output& dw, Window window) {
  if (!is_matmul(x, dw, dy, window)) return direct::weight_gradient(x, dy, dw, window);
  const i64 depth = dw.sample_size(), points = dy.pixels(), filters = dy.channels, size = filters * depth;
  const i64 splits =
      larger<i64>(smaller<i64>(smaller(points / BLOCK_POINTS, MAX_PARTIAL_SUMS / size), thread_count), 1);
  const i64 slices = smaller(thread_count / splits, filters);
  std::vector<float> partials((splits - 1) * size);
  parallel_for(splits * slices, points / splits * (size / slices / 16 + 1), [&](i64 first, i64 last) {
    for (i64 task = first; task < last; ++task) {
      const i64 split = task / slices, slice = task % slices, filter = filters * slice / slices;
      const i64 begin = points * split / splits, end = points * (split + 1) / splits;
      float* sums = (split ? partials.data() + (split - 1) * size : dw.data) + filter * depth;
      for (i64 point = begin; point < end; point += BLOCK_POINTS)
        matmul(MatrixView{dy.data, filters, true}.from(filter, point), {x.data + point * depth, depth}, sums, depth,
               filters * (slice + 1) / slices - filter, depth, smaller(BLOCK_POINTS, end - point), 1, point > begin);
    }
  });
  reduce_partials(partials, splits - 1, dw);
}

void cpu::bias_gradient(Images dy, const Output& db) {
  const i64 size = db.sample_size(), rows = dy.pixels() * dy.channels / size;
  const i64 splits = ceil_div(rows, 4 * BLOCK_POINTS);  // Short sums keep float32 accurate.
  std::vector<float> partials(splits * size);
  parallel_for(splits, rows / splits * size, [&](i64 first, i64 last) {
    float* __restrict__ sums = scratch(size);  // In `partials`, threads would contend for cache lines.
    for (i64 split = first; split < last; ++split) {
      std::fill_n(sums, size, 0.f);
      for (i64 row = rows * split / splits; row < rows * (split + 1) / splits; ++row)
        for (i64 i = 0; i < size; ++i) sums[i] += dy.data[row * size + i];
      std::copy_n(sums, size, partials.data() + split * size);
    }
  });
  std::fill_n(db.data, size, 0.f);
  reduce_partials(partials, splits, db);
}
