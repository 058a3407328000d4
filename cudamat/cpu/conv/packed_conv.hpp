// Convolution from filters that were packed beforehand, for any window and any number of groups. It needs no BLAS.
#pragma once
#include "common/images.hpp"

namespace packed {

// Returns how many floats `pack` may write, with any instruction set. Only the shape of the filters is read.
i64 size(Images filters, int groups);
void pack(Images filters, int groups, float* packed);
void forward(Images x, const float* packed, int groups, const Output& y, Window window);

}  // namespace packed
