// Winograd's convolution F(2x2, 3x3), for 3x3 filters with a stride and a dilation of 1, and without groups.
#pragma once
#include "conv/packed_conv.hpp"

namespace winograd {

constexpr int SIDE = 4;  // of a transformed filter, and of the part of the source that a tile reads

// Writes the 4x4 form of one 3x3 filter. Those forms are packed like any other filters.
void transform_filter(const float* filter, i64 channels, float* transformed);

packed::Job job(const packed::Stage& stage);

}  // namespace winograd
