// Moves a running average toward new values, with a thread for every four. Constants: THREADS, PERIOD, POWER,
// MIN_RATE and MAY_SKIP.
#include "optimizer/average.h"

extern "C" __global__ __launch_bounds__(THREADS) void update_average(const float* __restrict__ values,
                                                                     const i64* __restrict__ count,
                                                                     const i64* __restrict__ skips,
                                                                     float* __restrict__ average, i64 length) {
  const i64 at = 4 * (i64(blockIdx.x) * THREADS + threadIdx.x);
  if (at >= length || (MAY_SKIP && *skips)) return;
  const auto value = load<4>(values + at), old = load<4>(average + at);
  const float rate = average_rate(*count, PERIOD, POWER, MIN_RATE);
  float result[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) result[i] = averaged(old[i], value[i], rate);
  store(average + at, result);
}
