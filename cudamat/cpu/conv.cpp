// Convolution as matrix products over blocks of patches, each small enough to stay in its thread's cache.
#include <algorithm>

#include "conv.hpp"

namespace {

constexpr i64 BLOCK_POINTS = 256, MOST_PARTIAL_SUMS = 1 << 24;

// The windows on `image`, as a matrix with a row for each point of the output's grid.
struct Patches {
  Images image;
  Window window;
  int grid_height, grid_width, channels;  // of one group

  i64 points() const { return i64(image.count) * grid_height * grid_width; }
  i64 depth() const { return i64(window.height) * window.width * channels; }
  int groups() const { return image.channels / channels; }

  // Whether the image in memory is that matrix already: for a fully connected layer, or a 1x1 filter.
  bool is_image() const {
    const bool whole = window.height == image.height && window.width == image.width;
    const bool single = window.height * window.width == 1 && window.stride_y * window.stride_x == 1;
    return (whole || single) && is_inside() && is_dense();
  }

  bool is_dense() const { return groups() == 1 && window.dilation_y * window.dilation_x == 1; }

  bool is_inside() const {
    return window.pad_y == 0 && window.pad_x == 0 &&
           (grid_height - 1) * window.stride_y + (window.height - 1) * window.dilation_y < image.height &&
           (grid_width - 1) * window.stride_x + (window.width - 1) * window.dilation_x < image.width;
  }

  // Calls visit(pixels, offset, length) for each run of a block of the matrix that lies in the image.
  template <class Visit> void for_each_run(i64 first, i64 count, int group, Visit visit) const {
    i64 number = first / (grid_height * grid_width);
    int p = first / grid_width % grid_height, q = first % grid_width;
    for (i64 row = 0; row < count; ++row) {
      const int top = p * window.stride_y - window.pad_y, left = q * window.stride_x - window.pad_x;
      const int begin = ceil_div(larger(-left, 0), window.dilation_x);
      const int end = smaller(window.width, ceil_div(larger(image.width - left, 0), window.dilation_x));
      const int run = is_dense() ? end - begin : 1;
      for (int r = 0, y = top; r < window.height && y < image.height; ++r, y += window.dilation_y)
        for (int s = begin; s < end && y >= 0; s += run)
          visit(image.at(number, y, left + s * window.dilation_x) + group * channels,
                row * depth() + (i64(r) * window.width + s) * channels, i64(run) * channels);
      if (++q == grid_width) q = 0, ++p;
      if (p == grid_height) p = 0, ++number;
    }
  }

  const float* block(i64 first, i64 count, int group) const {
    if (is_image()) return image.data + first * depth();
    float* __restrict__ rows = scratch(count * depth());
    if (!is_inside()) std::fill_n(rows, count * depth(), 0.f);
    for_each_run(first, count, group, [&](const float* pixels, i64 offset, i64 length) {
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

void cpu::conv_forward(Images x, Images filters, const Output& y, Window window) {
  const Patches patches{x, window, y.height, y.width, filters.channels};
  const i64 depth = patches.depth(), per_group = y.channels / patches.groups();
  for_each_tile(patches.points(), y.channels, depth, BLOCK_POINTS, [&](i64 row, i64 rows, i64 column, i64 columns) {
    for (i64 begin = column, end; begin < column + columns; begin = end) {
      end = smaller((begin / per_group + 1) * per_group, column + columns);
      multiply({patches.block(row, rows, begin / per_group), depth}, Factor{filters.data, depth, true}.from(0, begin),
               y.data + row * y.channels + begin, y.channels, rows, end - begin, depth);
    }
    finish_tile(y, y.channels, row, rows, column, columns);
  });
}

void cpu::conv_input_gradient(Images dy, Images filters, const Output& dx, Window window) {
  const Patches patches{dx, window, dy.height, dy.width, filters.channels};
  const i64 depth = patches.depth(), per_image = i64(dy.height) * dy.width;
  const Factor gradient{dy.data, dy.channels}, weights{filters.data, depth};
  if (patches.is_image())
    return for_each_tile(patches.points(), depth, dy.channels, BLOCK_POINTS,
                         [&](i64 row, i64 rows, i64 column, i64 columns) {
                           multiply(gradient.from(row, 0), weights.from(0, column), dx.data + row * depth + column,
                                    depth, rows, columns, dy.channels);
                           finish_tile(dx, depth, row, rows, column, columns);
                         });
  const i64 together = larger<i64>(BLOCK_POINTS / per_image, 1), per_group = dy.channels / patches.groups();
  parallel_for(dx.count, per_image * depth * (dy.channels / 16 + 1), [&](i64 first, i64 last) {
    float* block = scratch(BLOCK_POINTS * depth);
    for (i64 image = first; image < last; image += together) {
      const i64 images = smaller(together, last - image), end = (image + images) * per_image;
      std::fill_n(dx.at(image, 0, 0), images * dx.case_size(), 0.f);
      for (i64 point = image * per_image; point < end; point += BLOCK_POINTS) {
        const i64 rows = smaller(BLOCK_POINTS, end - point);
        for (int group = 0; group < patches.groups(); ++group) {
          multiply(gradient.from(point, group * per_group), weights.from(group * per_group, 0), block, depth, rows,
                   depth, per_group);
          patches.for_each_run(point, rows, group, [&](float* __restrict__ pixels, i64 offset, i64 length) {
            for (i64 i = 0; i < length; ++i) pixels[i] += block[offset + i];
          });
        }
      }
      dx.finish(image * dx.case_size(), images * dx.case_size());
    }
  });
}

// Threads share out the points, each with sums of its own; where those would be too large, the filters too.
void cpu::conv_weight_gradient(Images x, Images dy, const Output& dw, Window window) {
  const Patches patches{x, window, dy.height, dy.width, dw.channels};
  const i64 per_group = dy.channels / patches.groups();
  const i64 depth = patches.depth(), points = patches.points(), filters = dy.channels, size = filters * depth;
  const i64 shares =
      larger<i64>(smaller<i64>(smaller(points / BLOCK_POINTS, MOST_PARTIAL_SUMS / size), thread_count), 1);
  const i64 slices = smaller(thread_count / shares, filters);
  std::vector<float> parts((shares - 1) * size);
  parallel_for(shares * slices, points / shares * (size / slices / 16 + 1), [&](i64 first, i64 last) {
    for (i64 task = first; task < last; ++task) {
      const i64 share = task / slices, slice = task % slices, last_filter = filters * (slice + 1) / slices;
      const i64 begin = points * share / shares, end = points * (share + 1) / shares;
      float* sums = (share ? parts.data() + (share - 1) * size : dw.data);
      for (i64 point = begin; point < end; point += BLOCK_POINTS) {
        const i64 count = smaller(BLOCK_POINTS, end - point);
        for (i64 filter = filters * slice / slices, next; filter < last_filter; filter = next) {
          next = smaller((filter / per_group + 1) * per_group, last_filter);
          multiply(Factor{dy.data, filters, true}.from(filter, point),
                   {patches.block(point, count, filter / per_group), depth}, sums + filter * depth, depth,
                   next - filter, depth, count, 1, point > begin);
        }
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
