// Direct convolution, without im2col, for any window and any number of groups.
#pragma once
#include "common/images.hpp"
#include "common/parallel.hpp"

// Applies the epilogue to a tile of `out`, viewed as a matrix whose rows are `pitch` apart.
inline void finish_tile(const Output& out, i64 pitch, i64 row, i64 rows, i64 column, i64 columns) {
  if (out.is_plain()) return;
  if (columns == pitch) return out.finish(row * pitch, rows * pitch);
  for (i64 i = row; i < row + rows; ++i) out.finish(i * pitch + column, columns);
}

// Writes the transpose of `from` (rows x columns) to `to`.
inline void transpose(const float* from, i64 from_pitch, float* to, i64 to_pitch, i64 rows, i64 columns) {
  constexpr i64 SIDE = 16;
  for (i64 top = 0; top < rows; top += SIDE)
    for (i64 left = 0; left < columns; left += SIDE) {
      const float* corner = from + top * from_pitch + left;
      const i64 height = smaller(SIDE, rows - top), width = smaller(SIDE, columns - left);
      float tile[SIDE][SIDE];
      const auto move = [&](i64 height, i64 width) {
        for (i64 i = 0; i < height; ++i)
          for (i64 j = 0; j < width; ++j) tile[i][j] = corner[i * from_pitch + j];
        for (i64 j = 0; j < width; ++j)
          for (i64 i = 0; i < height; ++i) to[(left + j) * to_pitch + top + i] = tile[i][j];
      };
      if (height == SIDE && width == SIDE) move(SIDE, SIDE);  // Constant sizes let the compiler vectorize.
      else move(height, width);
    }
}

namespace direct {

void forward(Images x, Images filters, const Output& y, Window window);
void input_gradient(Images dy, Images filters, const Output& dx, Window window);
void weight_gradient(Images x, Images dy, const Output& dw, Window window);

}  // namespace direct
