// Cross-map response norm, y = x * D^-POWER with D = 1 + ADD_SCALE * (sum of x^2 over SIZE channels), or its gradient.
// A block holds TILE pixels in shared memory. A thread moves one vector at a time, and sums one chunk of SIZE channels
// at a time. Constants: those above, In, V, PIXELS, THREADS, BLOCKED and BACKWARD.
#include "common/epilogue.cuh"
#include "norm/window_sums.h"

constexpr int VECTORS = OUT_PITCH / V, ROUNDS = ceil_div(TILE * VECTORS, THREADS);
constexpr int LINE = (OUT_PITCH + VECTORS) | 1;  // A gap after each vector and an odd length avoid bank conflicts.
static_assert(2 * TILE * LINE * sizeof(float) == SHARED_BYTES);

inline void sum_windows(const float* values, float* sums, int before) {
  __syncthreads();
  for (int chunk = threadIdx.x; chunk < TILE * ceil_div(OUT_CHANNELS, SIZE); chunk += THREADS) {
    const int line = chunk % TILE * LINE;
    window_sums(values + line, sums + line, OUT_CHANNELS, SIZE, before, BLOCKED, chunk / TILE * SIZE,
                [](u32 channel) { return channel + channel / V; });
  }
  __syncthreads();
}

// Calls visit(round, pixel, channel, slot) for each of this thread's vectors.
template <class Visit> inline void for_each_vector(Visit visit) {
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const u32 number = round * THREADS + threadIdx.x, line = number / VECTORS, vector = number % VECTORS;
    const u32 pixel = blockIdx.x * TILE + line;
    if (line < TILE && pixel < PIXELS) visit(round, pixel, vector * V, line * LINE + vector * (V + 1));
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void response_norm(const In* __restrict__ x, const In* __restrict__ dy,
                                                                    const Epilogue epilogue) {
  extern __shared__ float shared[];
  float* const values = shared;
  float* const sums = shared + TILE * LINE;
  Vector<In, V> inputs[ROUNDS], gradients[ROUNDS];
  float results[ROUNDS][V];
  for_each_vector([&](int round, int pixel, int channel, int) {
    inputs[round] = load<V>(x + i64(pixel) * OUT_PITCH + channel);
    if constexpr (BACKWARD) gradients[round] = load<V>(dy + i64(pixel) * OUT_PITCH + channel);
  });
  for_each_vector([&](int round, int, int, int slot) {
#pragma unroll
    for (int i = 0; i < V; ++i) values[slot + i] = inputs[round][i] * inputs[round][i];
  });
  sum_windows(values, sums, SIZE / 2);
  for_each_vector([&](int round, int, int, int slot) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float denominator = 1 + ADD_SCALE * sums[slot + i], factor = inverse_power(denominator, POWER);
      results[round][i] = factor * (BACKWARD ? gradients[round][i] : inputs[round][i]);
      if constexpr (BACKWARD) values[slot + i] = __fdividef(results[round][i] * inputs[round][i], denominator);
    }
  });
  if constexpr (BACKWARD) sum_windows(values, sums, SIZE - 1 - SIZE / 2);  // over the windows that contain a channel
  for_each_vector([&](int round, int pixel, int channel, int slot) {
    if constexpr (BACKWARD) {
#pragma unroll
      for (int i = 0; i < V; ++i) results[round][i] -= 2 * ADD_SCALE * POWER * inputs[round][i] * sums[slot + i];
    }
    epilogue.write(pixel, channel, results[round]);
  });
}
