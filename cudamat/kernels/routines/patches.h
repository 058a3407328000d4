// Crops, tiles and correlations of images. A pixel outside its image is read as NaN, except by `correlate`.
#pragma once
#include "routines/routine.h"

namespace routines {

struct Cropping {
  i64 width, height, channels, patch_width, patch_height;
};

// Images are columns of [channel][y][x]. Patches are columns too, or rows with `by_rows`.
inline void extract_patches(Cell cell, const float* images, const float* lefts, const float* tops, const float* flips,
                            float* patches, Cropping crop, i64 by_rows) {
  const i64 image = by_rows ? cell.row : cell.column, value = by_rows ? cell.column : cell.row;
  const i64 line = value / crop.patch_width, channel = line / crop.patch_height;
  const i64 shifted = index_of(lefts[image]) + value % crop.patch_width;
  const i64 y = index_of(tops[image]) + line % crop.patch_height;
  const i64 x = flips[image] > 0.5f ? crop.width - 1 - shifted : shifted;
  const bool is_inside = is_within(x, crop.width) && is_within(y, crop.height);
  const i64 map = channel + crop.channels * image;
  patches[cell.at] = is_inside ? images[x + crop.width * (y + crop.height * map)] : not_a_number();
}
ROUTINE(extract_patches);

// Images are square columns of [x][y][channel], and the offsets count from the central crop.
inline void translate(Cell cell, const float* images, const float* x_offsets, const float* y_offsets, float* out,
                      i64 side, i64 crop_side, i64 channels, i64 margin) {
  const i64 pixel = cell.row / channels, channel = cell.row - pixel * channels;
  const i64 x = pixel / crop_side + margin + index_of(x_offsets[cell.column]);
  const i64 y = pixel % crop_side + margin + index_of(y_offsets[cell.column]);
  const bool is_inside = is_within(x, side) && is_within(y, side);
  out[cell.at] = is_inside ? images[channel + channels * (y + side * (x + side * cell.column))] : not_a_number();
}
ROUTINE(translate);

inline void split_into_tiles(Cell cell, const float* images, float* out, i64 side, i64 tile_side) {
  const i64 line = cell.row / tile_side, tile = line / tile_side, across = side / tile_side;
  const i64 x = tile % across * tile_side + cell.row % tile_side, y = tile / across * tile_side + line % tile_side;
  out[cell.at] = images[x + side * (y + side * cell.column)];
}
ROUTINE(split_into_tiles);

inline void correlate(Cell cell, const float* x, const float* kernel, float* out, i64 rows, i64 columns,
                      i64 kernel_rows, i64 kernel_columns) {
  const i64 top = cell.row - kernel_rows / 2, left = cell.column - kernel_columns / 2;
  float sum = 0;
  for (i64 j = larger(-left, 0ll); j < smaller(kernel_columns, columns - left); ++j)
    for (i64 i = larger(-top, 0ll); i < smaller(kernel_rows, rows - top); ++i)
      sum += kernel[i + kernel_rows * j] * x[top + i + rows * (left + j)];
  out[cell.at] = sum;
}
ROUTINE(correlate);

}  // namespace routines
