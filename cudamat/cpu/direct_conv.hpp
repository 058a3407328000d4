// Convolution straight from the images, for any window and any number of groups.
#pragma once
#include "images.hpp"
#include "parallel.hpp"

// Finishes a tile of `out`, seen as a matrix whose rows lie `pitch` apart.
inline void finish_tile(const Output& out, i64 pitch, i64 row, i64 rows, i64 column, i64 columns) {
  if (columns == pitch) return out.finish(row * pitch, rows * pitch);
  for (i64 i = row; i < row + rows; ++i) out.finish(i * pitch + column, columns);
}

namespace direct {

void forward(Images x, Images filters, const Output& y, Window window);
void input_gradient(Images dy, Images filters, const Output& dx, Window window);
void weight_gradient(Images x, Images dy, const Output& dw, Window window);

}  // namespace direct
