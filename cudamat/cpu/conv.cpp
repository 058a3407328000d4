// Convolution as matrix products over blocks of patches, each small enough to stay in its thread's cache.
#include <algorithm>

#include "conv.hpp"

namespace {

constexpr i64 BLOCK_POINTS = 256, MOST_PARTIAL_SUMS = 1 << 24;

// The windows on `image`, as a matrix with a row for each point of the output's grid.
struct Patches {
  Images image;
  Window window;
  int grid_height, grid_width;

  i64 points() const { return i64(image.count) * grid_height * grid_width; }
  i64 depth() const { return i64(window.height) * window.width * image.channels; }

  // Whether the image in memory is that matrix already: for a fully connected layer, or a 1x1 filter.
  bool is_image() const {
    const bool whole = window.height == image.height && window.width == image.width;
    const bool single = window.height * window.width == 1 && window.stride_y * window.stride_x == 1;
    return (whole || single) && window.pad_y == 0 && window.pad_x == 0;
  }

  bool is_inside() const { return window.pad_y == 0 && window.pad_x == 0; }

  // Calls visit(pixels, offset, length) for each run of a block of the matrix that lies in the image.
  template <class Visit> void for_each_run(i64 first, i64 count, Visit visit) const {
    i64 number = first / (grid_height * grid_width);
    int p = first / grid_width % grid_height, q = first % grid_width;
    for (i64 row = 0; row < count; ++row) {
      const int top = p * window.stride_y - window.pad_y, left = q * window.stride_x - window.pad_x;
      const int begin = larger(-left, 0), end = smaller(window.width, image.width - left);
      for (int r = larger(-top, 0); r < smaller(window.height, image.height - top) && begin < end; ++r)
        visit(image.at(number, top + r, left + begin), row * depth() + (i64(r) * window.width + begin) * image.channels,
              i64(end - begin) * image.channels);
      if (++q == grid_width) q = 0, ++p;
      if (p == grid_height) p = 0, ++number;
    }
  }

  const float* block(i64 first, i64 count) const {
    if (is_image()) return image.data + first * depth();
    float* __restrict__ rows = scratch(count * depth());
    if (!is_inside()) std::fill_n(rows, count * depth(), 0.f);
    for_each_run(first, count, [&](const float* pixels, i64 offset, i64 length) {
      memcpy(rows + offset, pixels, length * sizeof(float));
    });
    return rows;
  }
};

void finish_tile(const Output& out, i64 pitch, i64 row, i64 rows, i64 column, i64 columns) {
  if (columns == pitch) return out.finish(row * pitch, rows * pitch);
  for (i64 i = row; i < row + rows; ++i) out.finish(i * pitch + column, columns);
}

// out = the sum of itself and `count` arrays like it in `parts`, finished.
void join_parts(const std::vector<float>& parts, i64 count, const Output& out) {
  const i64 size = out.pixels() * out.channels;
  parallel_for(size, count + 1, [&](i64 first, i64 last) {
    for (i64 part = 0; part < count; ++part)
      for (i64 i = first; i < last; ++i) out.data[i] += parts[part * size + i];
    out.finish(first, last - first);
  });
}

}  // namespace

void cpu::conv_forward(Images x, const float* filters, const Output& y, Window window) {
  const Patches patches{x, window, y.height, y.width};
  const i64 depth = patches.depth();
  for_each_tile(patches.points(), y.channels, depth, BLOCK_POINTS, [&](i64 row, i64 rows, i64 column, i64 columns) {
    multiply({patches.block(row, rows), depth}, Factor{filters, depth, true}.from(0, column),
             y.data + row * y.channels + column, y.channels, rows, columns, depth);
    finish_tile(y, y.channels, row, rows, column, columns);
  });
}

void cpu::conv_input_gradient(Images dy, const float* filters, const Output& dx, Window window) {
  const Patches patches{dx, window, dy.height, dy.width};
  const i64 depth = patches.depth(), per_image = i64(dy.height) * dy.width;
  const Factor gradient{dy.data, dy.channels}, weights{filters, depth};
  if (patches.is_image())
    return for_each_tile(patches.points(), depth, dy.channels, BLOCK_POINTS,
                         [&](i64 row, i64 rows, i64 column, i64 columns) {
                           multiply(gradient.from(row, 0), weights.from(0, column), dx.data + row * depth + column,
                                    depth, rows, columns, dy.channels);
                           finish_tile(dx, depth, row, rows, column, columns);
                         });
  const i64 group = larger<i64>(BLOCK_POINTS / per_image, 1);
  parallel_for(dx.count, per_image * depth * (dy.channels / 16 + 1), [&](i64 first, i64 last) {
    float* block = scratch(BLOCK_POINTS * depth);
    for (i64 image = first; image < last; image += group) {
      const i64 images = smaller(group, last - image), end = (image + images) * per_image;
      std::fill_n(dx.at(image, 0, 0), images * dx.case_size(), 0.f);
      for (i64 point = image * per_image; point < end; point += BLOCK_POINTS) {
        const i64 rows = smaller(BLOCK_POINTS, end - point);
        multiply(gradient.from(point, 0), weights, block, depth, rows, depth, dy.channels);
        patches.for_each_run(point, rows, [&](float* __restrict__ pixels, i64 offset, i64 length) {
          for (i64 i = 0; i < length; ++i) pixels[i] += block[offset + i];
        });
      }
      dx.finish(image * dx.case_size(), images * dx.case_size());
    }
  });
}

// Threads share out the points, each with sums of its own; where those would be too large, the filters too.
void cpu::conv_weight_gradient(Images x, Images dy, const Output& dw, Window window) {
  const Patches patches{x, window, dy.height, dy.width};
  const i64 depth = patches.depth(), points = patches.points(), filters = dy.channels, size = filters * depth;
  const i64 shares =
      larger<i64>(smaller<i64>(smaller(points / BLOCK_POINTS, MOST_PARTIAL_SUMS / size), thread_count), 1);
  const i64 slices = smaller(thread_count / shares, filters);
  std::vector<float> parts((shares - 1) * size);
  parallel_for(shares * slices, points / shares * (size / slices / 16 + 1), [&](i64 first, i64 last) {
    for (i64 task = first; task < last; ++task) {
      const i64 share = task / slices, slice = task % slices, filter = filters * slice / slices;
      const i64 begin = points * share / shares, end = points * (share + 1) / shares;
      float* sums = (share ? parts.data() + (share - 1) * size : dw.data) + filter * depth;
      for (i64 point = begin; point < end; point += BLOCK_POINTS) {
        const i64 count = smaller(BLOCK_POINTS, end - point);
        multiply(Factor{dy.data, filters, true}.from(filter, point), {patches.block(point, count), depth}, sums, depth,
                 filters * (slice + 1) / slices - filter, depth, count, 1, point > begin);
      }
    }
  });
  join_parts(parts, shares - 1, dw);
}

void cpu::bias_gradient(Images dy, const Output& db) {
  const i64 size = db.case_size(), rows = dy.pixels() * dy.channels / size;
  const i64 shares = ceil_div(rows, 4 * BLOCK_POINTS);  // short sums keep float32 accurate
  std::vector<float> parts(shares * size);
  parallel_for(shares, rows / shares * size, [&](i64 first, i64 last) {
    for (i64 share = first; share < last; ++share) {
      float* __restrict__ sums = parts.data() + share * size;
      for (i64 row = rows * share / shares; row < rows * (share + 1) / shares; ++row)
        for (i64 i = 0; i < size; ++i) sums[i] += dy.data[row * size + i];
    }
  });
  std::fill_n(db.data, size, 0.f);
  join_parts(parts, shares, db);
}
