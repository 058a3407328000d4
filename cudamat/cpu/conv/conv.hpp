// Convolution. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "common/images.hpp"
#include "common/parallel.hpp"
#include "conv/adder_correction.h"
#include "conv/local.h"

namespace cpu {

void conv_forward(Images x, Images filters, const Output& y, Window window);
void conv_input_gradient(Images dy, Images filters, const Output& dx, Window window);
void conv_weight_gradient(Images x, Images dy, const Output& dw, Window window);
void bias_gradient(Images dy, const Output& db);
void local(int pass, Local layer, const float* first, const float* second, const Output& out);

// adder.cpp
void adder_forward(Images x, Images filters, const Output& y, Window window);
void adder_input_gradient(const float* x, Images dy, Images filters, const Output& dx, Window window);

}  // namespace cpu
