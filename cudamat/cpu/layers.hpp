// The image ops without weights. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "images.hpp"
#include "parallel.hpp"

namespace cpu {

// pool.cpp
void pool_forward(Images x, const Output& y, Window window, bool average);
void pool_backward(Images dy, const float* x, const float* y, const Output& dx, Window window, bool average);

// norm.cpp. `dy` is null for the forward pass.
void response_norm(const float* x, const float* dy, const Output& out, int size, float add_scale, float power,
                   bool blocked);

// pointwise.cpp
void pointwise(const float* x, const Output& out);

}  // namespace cpu
