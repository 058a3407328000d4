// The gradients of a 1x1 convolution's filters and of the batch norm after it, from sums over COUNT pixels.
// ops/conv_batch_norm.py has the formulas and the constants. A block takes EACH filters, and a thread one channel.
#include "common/thread_group.h"
#include "norm/coefficients.h"

// The sums of x, x x^T, dy and dy x^T. Those of dy are in PARTIALS rows, whose filters are SUM_STRIDE apart.
struct Sums {
  const float *x, *x_products, *dy, *products;
};

// `of_dy` is the transpose of a W, and `scaled_filters` is b W.
struct Results {
  float *filters, *gamma, *beta;
  In *of_dy, *scaled_filters;
  float* dy_means;
};

extern "C" __global__ __launch_bounds__(THREADS) void conv_norm_gradients(const In* filters, const float* table,
                                                                          const Sums sums, const Results out) {
  static_assert(PITCH <= THREADS && FILTER_PITCH % EACH == 0);
  grid_dependency_wait();
  const ThreadGroup group;
  const int first = blockIdx.x * EACH, channel = group.rank;
  const bool has_channel = channel < PITCH;
  const float mean = has_channel ? sums.x[channel] / COUNT : 0;
  __shared__ __align__(16) float weights[PITCH][EACH];
  __shared__ float x_sums[PITCH];
  float own[EACH], products[EACH], dy_sums[EACH] = {};
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const bool exists = has_channel && first + i < FILTERS;
    own[i] = exists ? widen(filters[(first + i) * PITCH + channel]) : 0;
    products[i] = exists ? sums.products[(first + i) * PITCH + channel] : 0;
  }
#pragma unroll 4
  for (int row = group.rank; row < PARTIALS; row += THREADS)
#pragma unroll
    for (int i = 0; i < EACH; ++i) dy_sums[i] += sums.dy[(i64(row) * FILTER_PITCH + first + i) * SUM_STRIDE];
  if (has_channel) store(weights[channel], own), x_sums[channel] = sums.x[channel];
  __syncthreads();

  float covariances[EACH] = {};  // These are the elements of W C.
  if (has_channel)
#pragma unroll 32
    for (int other = 0; other < CHANNELS; ++other) {
      const float centered = fmaf(-x_sums[other], mean, sums.x_products[other * PITCH + channel]);
#pragma unroll
      for (int i = 0; i < EACH; ++i) covariances[i] += weights[other][i] * centered;
    }

#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const int filter = first + i;
    const float a = table[SCALE_ROW * FILTER_PITCH + filter];
    const float inverse_std = table[INVERSE_STD_ROW * FILTER_PITCH + filter];
    const float dy_sum = group.sum(dy_sums[i]), centered = fmaf(-dy_sum, mean, products[i]);
    const float gamma_gradient = group.sum(own[i] * centered) * inverse_std;
    const float b = -a * inverse_std * gamma_gradient / COUNT;
    if (channel < CHANNELS) out.of_dy[channel * FILTER_PITCH + filter] = narrow<In>(a * own[i]);
    if (has_channel && filter < FILTERS) {
      out.filters[filter * PITCH + channel] = FILTERS_SCALE * (a * centered + b * covariances[i]);
      out.scaled_filters[filter * PITCH + channel] = narrow<In>(b * own[i]);
    }
    if (channel == 0) {
      out.gamma[filter] = NORM_SCALE * gamma_gradient, out.beta[filter] = NORM_SCALE * dy_sum;
      out.dy_means[filter] = dy_sum / COUNT;
    }
  }
}
