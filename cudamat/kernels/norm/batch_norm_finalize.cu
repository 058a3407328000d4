// Adds up PARTIALS rows of partial channel sums in a fixed order, and computes batch norm's coefficients. A block takes
// four channels. Constants: the fields of `BatchNormConfig`, PARTIALS, THREADS, CHANNELS, PITCH, and Pivot, the element
// type of `pivots`, which may be null.
#include "norm/batch_norm.h"

extern "C" __global__ __launch_bounds__(THREADS) void batch_norm_finalize(const float* partials, const Pivot* pivots,
                                                                          const ChannelInputs inputs,
                                                                          const ChannelOutputs outputs) {
  grid_dependency_wait();
  const int own = threadIdx.x % 4, channel = 4 * blockIdx.x + own;
  float in[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) in[i] = inputs.of[i][channel];
  const float pivot = pivots ? widen(pivots[channel]) : 0;
  float sum = 0, products = 0;
#pragma unroll 16
  for (int split = threadIdx.x / 4; split < PARTIALS; split += THREADS / 4) {
    const auto pair = load<2>(partials + (i64(split) * PITCH + channel) * 2);
    sum += pair[0], products += pair[1];
  }
  const auto across_lanes = [&] {
#pragma unroll
    for (int distance = 16; distance >= 4; distance /= 2) {
      sum += __shfl_xor_sync(ALL_LANES, sum, distance);
      products += __shfl_xor_sync(ALL_LANES, products, distance);
    }
  };
  across_lanes();
  if constexpr (THREADS > 32) {
    __shared__ float of_warp[2][THREADS / 8];
    const int slot = threadIdx.x / 32 * 4 + own;
    if (threadIdx.x % 32 < 4) of_warp[0][slot] = sum, of_warp[1][slot] = products;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    sum = products = 0;
    for (int i = threadIdx.x; i < THREADS / 8; i += 32) sum += of_warp[0][i], products += of_warp[1][i];
    across_lanes();
  }
  if (threadIdx.x >= 4) return;
  if (channel < CHANNELS) {
    finalize_channel({PASS, STANDARD, COUNT, EPSILON, RUNNING_DECAY, GRADIENT_SCALE}, in, sum, products, pivot, outputs,
                     channel, PITCH);
  } else {
    for (int row = 0; row < 4; ++row) outputs.table[row * PITCH + channel] = 0;
  }
}
