// Splits the filters for `conv_bf16x6.cu`, once for all tiles of rows. Each block writes one step of BN columns.
#include "conv/bf16x6_parts.cuh"

extern "C" __global__ __launch_bounds__(128) void bf16x6_filters(const Operands operands, SplitB* split) {
  grid_dependency_wait();
  LoadedB(operands, blockIdx.x / STEPS * BN, blockIdx.x % STEPS).split_into(split[blockIdx.x]);
}
