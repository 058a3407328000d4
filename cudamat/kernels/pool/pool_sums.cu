// Computes the sums for batch norm's backward pass: those of dx and dx * x, where dx is a max pool's input gradient. dx
// is zero except at the maxima, so the sums run over the pool's output. Constants: pool.cuh's, ACROSS and DOWN.
#include "norm/block_sums.cuh"
#include "pool/pool.cuh"

extern "C" __global__ __launch_bounds__(ACROSS* DOWN) void pool_sums(const In* dy, const In* x,
                                                                     const ArgmaxIndex* argmax, float* partials) {
  grid_dependency_wait();
  SummingThread<ACROSS, DOWN, V, OUT_PITCH> own;
  for (u32 pixel = blockIdx.x * DOWN + own.down; pixel < IMAGES * P * Q && own.channel < OUT_PITCH;
       pixel += gridDim.x * DOWN) {
    const auto gradient = load<V>(dy + i64(pixel) * OUT_PITCH + own.channel);
    const Argmax found = *reinterpret_cast<const Argmax*>(argmax + i64(pixel) * OUT_PITCH + own.channel);
    float chosen[V] = {};
    for_each_tap(x, pixel, own.channel, [&](int tap, bool, const Vector<In, V>& loaded) {
#pragma unroll
      for (int i = 0; i < V; ++i) chosen[i] = found.tap[i] == tap ? loaded[i] : chosen[i];
    });
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float sent = found.tap[i] == NO_ARGMAX ? 0 : gradient[i];
      own.sums[2 * i] += sent, own.sums[2 * i + 1] += sent * chosen[i];
    }
  }
  own.finish(partials);
}
