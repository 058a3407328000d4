// Writes one row of `partials` per blockIdx.x: each channel's sums of a and a * d, over some of the PIXELS. d is x
// minus its first pixel, which avoids cancellation when the mean is large. a is dy if HAS_DY, and otherwise d. A block
// is ACROSS threads of V channels each, by DOWN threads. Constants: those above, In, Gradient and PITCH.
#include "norm/block_sums.cuh"

extern "C" __global__ __launch_bounds__(ACROSS* DOWN) void channel_sums(const In* x, const Gradient* dy,
                                                                        float* partials) {
  grid_dependency_wait();
  constexpr int LOADS_IN_FLIGHT = 4;
  SummingThread<ACROSS, DOWN, V, PITCH> own;
  const int down = own.down, channel = own.channel;
  if (channel < PITCH) {
    const auto pivot = load<V>(x + channel);
    for (u32 first = blockIdx.x * DOWN * LOADS_IN_FLIGHT + down; first < PIXELS;
         first += gridDim.x * DOWN * LOADS_IN_FLIGHT) {
      Vector<In, V> values[LOADS_IN_FLIGHT];
      Vector<Gradient, V> gradients[LOADS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
        const u32 pixel = first + i * DOWN;
        values[i] = pivot, gradients[i] = {};
        if (pixel < PIXELS) values[i] = load<V>(x + i64(pixel) * PITCH + channel);
        if (HAS_DY && pixel < PIXELS) gradients[i] = load<V>(dy + i64(pixel) * PITCH + channel);
      }
#pragma unroll
      for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
#pragma unroll
        for (int j = 0; j < V; ++j) {
          const float d = values[i][j] - pivot[j], a = HAS_DY ? gradients[i][j] : d;
          own.sums[2 * j] += a, own.sums[2 * j + 1] += a * d;
        }
    }
  }
  own.finish(partials);
}
