// Depthwise convolution from filters that are packed as a row of channels for each tap.
#pragma once
#include "conv/packed_conv.hpp"

namespace depthwise {

packed::Job job(const packed::Stage& stage);

// The range must consist of whole lines.
packed::PixelRange pixel_range(const packed::Stage& stage);

}  // namespace depthwise
