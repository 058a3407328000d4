// Finishes the `Factors` of ops/conv_batch_norm.py, with a block for each channel. The bias is computed from the
// rounded factors, so that the means of dy and x cancel exactly.
#include "common/thread_group.h"

extern "C" __global__ __launch_bounds__(THREADS) void conv_norm_factors(const float* unrounded_of_x,
                                                                        const float* x_sums, const float* dy_means,
                                                                        const In* of_dy, In* of_x, float* bias) {
  grid_dependency_wait();
  const ThreadGroup group;
  const int channel = blockIdx.x;
  float total = 0;
  if (channel < CHANNELS) {
#pragma unroll 4
    for (int filter = group.rank; filter < FILTERS; filter += THREADS)
      total += widen(of_dy[channel * FILTER_PITCH + filter]) * dy_means[filter];
    if (const int other = group.rank; other < PITCH) {
      const In rounded = narrow<In>(unrounded_of_x[channel * PITCH + other]);
      total += widen(rounded) * (x_sums[other] / COUNT);
      of_x[channel * PITCH + other] = rounded;
    }
  }
  total = group.sum(total);
  if (group.rank == 0) bias[channel] = -total;
}
