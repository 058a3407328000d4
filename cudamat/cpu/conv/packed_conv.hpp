// Convolution from filters that were packed beforehand, for any window and any number of groups. It needs no BLAS.
#pragma once
#include <functional>
#include <vector>

#include "common/images.hpp"

namespace packed {

enum Method { DIRECT, DEPTHWISE, WINOGRAD };  // As in ops/conv_packed.py.

// Returns how many floats `pack` may write, with any instruction set. Only the shape of the filters is read.
i64 size(Images filters, int groups, int method);
void pack(Images filters, int groups, int method, float* packed);

struct Stage {
  Images x;
  const float* packed;
  int groups, method;
  Output y;
  Window window;
  const float* gate;  // A 1x1 convolution multiplies its source by this value of each image and channel, if any.
  float* line_sums;   // A depthwise convolution writes each channel's sum over each line here, unless it is null.
};

// Computes a whole result on all threads, as often as it is called.
using Job = std::function<void()>;
Job job(const Stage& stage);

// Computes the pixels [first, last) of a stage on the calling thread. `x` and `y` take the place of the operands' data,
// and need to be valid only at the lines that those pixels touch.
using PixelRange = std::function<void(const float* x, float* y, i64 first, i64 last)>;
PixelRange pixel_range(const Stage& stage);

// Runs stages of which each reads the result of the one before, and stores only the last result. It is in
// conv_chain.cpp.
Job chain(const std::vector<Stage>& stages);

}  // namespace packed
