// Batch norm and response norm. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "common/images.hpp"
#include "common/parallel.hpp"
#include "norm/batch_norm.h"

namespace cpu {

// `dy` is null for the forward pass.
void response_norm(const float* x, const float* dy, const Output& out, int size, float add_scale, float power,
                   bool blocked);
// For INFERENCE_PASS, `x` has only its channels. `dy` is null in the forward pass.
void batch_norm_finalize(BatchNormConfig config, Images x, const float* dy, ChannelInputs inputs,
                         ChannelOutputs outputs);
// `second` is null in the forward pass.
void affine(const float* x, const float* second, const float* table, const Output& out);

}  // namespace cpu
