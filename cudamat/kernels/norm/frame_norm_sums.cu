// Writes the sums of frame_norm.h for SPLITS parts of each frame, laid out as [split][frame][channel][2]. A block is
// ACROSS threads of V channels each, by DOWN threads. Other constants: KIND, BACKWARD, FRAMES, FRAME_PIXELS, PITCH, In
// and Gradient.
#include "norm/block_sums.cuh"
#include "norm/frame_norm.h"

extern "C" __global__ __launch_bounds__(ACROSS* DOWN) void frame_norm_sums(const In* x, const Gradient* dy,
                                                                           float* parts) {
  grid_dependency_wait();
  constexpr u32 LOADS_IN_FLIGHT = 4, STEP = SPLITS * DOWN;
  SummingThread<ACROSS, DOWN, V, PITCH> own;
  if (own.channel < PITCH) {
    const auto at = [&](i64 pixel) { return (i64(blockIdx.x % FRAMES) * FRAME_PIXELS + pixel) * PITCH + own.channel; };
    float pivots[V] = {};
    if constexpr (KIND == GROUP_NORM) {
      const auto sample = [&](int which) { return load<V>(x + at(pivot_pixel(FRAME_PIXELS, which))); };
      const auto a = sample(0), b = sample(1), c = sample(2);
#pragma unroll
      for (int j = 0; j < V; ++j) pivots[j] = median_of(a[j], b[j], c[j]);
    }
    for (u32 first = blockIdx.x / FRAMES * DOWN + own.down; first < FRAME_PIXELS; first += LOADS_IN_FLIGHT * STEP) {
      Vector<In, V> inputs[LOADS_IN_FLIGHT] = {};
      Vector<Gradient, V> gradients[LOADS_IN_FLIGHT] = {};
#pragma unroll
      for (u32 i = 0; i < LOADS_IN_FLIGHT; ++i)
        if (const u32 pixel = first + i * STEP; pixel < FRAME_PIXELS) {
          inputs[i] = load<V>(x + at(pixel));
          if constexpr (BACKWARD) gradients[i] = load<V>(dy + at(pixel));
        }
#pragma unroll
      for (u32 i = 0; i < LOADS_IN_FLIGHT; ++i)
#pragma unroll
        for (int j = 0; j < V; ++j) {
          const float d = first + i * STEP < FRAME_PIXELS ? inputs[i][j] - pivots[j] : 0;
          const float a = BACKWARD ? gradients[i][j] : d;
          own.sums[2 * j] += a, own.sums[2 * j + 1] += a * d;
        }
    }
  }
  own.finish(parts);
}
