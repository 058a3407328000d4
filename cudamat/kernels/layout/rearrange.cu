// Moves values between frames, pixels and channels. Constants: In, PIXELS, V, and Rearrangement's.
#include "common/epilogue.cuh"
#include "layout/rearrangement.h"

extern "C" __global__ void rearrange(const In* x, const Epilogue epilogue) {
  await_earlier_kernels();
  const Item<PIXELS, V> item;
  if (!item.exists) return;
  constexpr Rearrangement HOW{MOVE, H, W, PITCH, P, Q, RUN, FRAMES, STACKS, SIZE, STRIDE, PADDING};
  float values[V] = {};
  if constexpr (RUN % V == 0) {
    if (item.channel < OUT_CHANNELS)
      HOW.sources(item.pixel, item.channel, [&](i64 at) {
        const auto loaded = load<V>(x + at);
#pragma unroll
        for (int i = 0; i < V; ++i) values[i] += loaded[i];
      });
  } else {
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (item.channel + i < OUT_CHANNELS)
        HOW.sources(item.pixel, item.channel + i, [&](i64 at) { values[i] += widen(x[at]); });
  }
  epilogue.write(item.pixel, item.channel, values);
}
