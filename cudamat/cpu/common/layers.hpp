// The image ops without weights. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "norm/batch_norm.h"
#include "pointwise/gaussian_dropout.h"
#include "common/images.hpp"
#include "common/parallel.hpp"
#include "layout/rearrangement.h"

namespace cpu {

// pool.cpp
void pool_forward(Images x, const Output& y, Window window, int kind);
void pool_backward(Images dy, const float* x, const float* y, const Output& dx, Window window, int kind);

// response_norm.cpp. `dy` is null for the forward pass.
void response_norm(const float* x, const float* dy, const Output& out, int size, float add_scale, float power,
                   bool blocked);

// batch_norm.cpp. For RECALL, `x` has only its channels. `dy` and `second` are null in the forward pass.
void batch_norm_finalize(Normalisation how, Images x, const float* dy, ChannelInputs inputs, ChannelOutputs outputs);
void affine(const float* x, const float* second, const float* table, const Output& out);

// pointwise.cpp
struct Piece {
  const float* source;
  int source_channels, first, count;
};
void assemble(const std::vector<Piece>& pieces, const Output& out);
void pointwise(const float* x, const Output& out);
void gaussian_dropout(GaussianDropout dropout, const float* x, const float* dy, const Output& out);

// rearrange.cpp
void rearrange(Rearrangement how, const float* x, const Output& out);

}  // namespace cpu
