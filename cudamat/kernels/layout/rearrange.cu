// Moves values between frames, pixels and channels, and multiplies them by `factors` if FACTOR_PIXELS is not 0.
// Constants: In, PIXELS, V, FACTOR_PIXELS, Rearrangement's, and FILL_BITS, the float for a value that has no source.
#include "common/epilogue.cuh"
#include "layout/rearrangement.h"

extern "C" __global__ void rearrange(const In* x, const int* table, const float* factors, const Epilogue epilogue) {
  grid_dependency_wait();
  const Item<PIXELS, V> item;
  if (!item.exists) return;
  constexpr Rearrangement HOW{MOVE, H, W, PITCH, P, Q, RUN, IS_SUM, FRAMES, STACKS, SIZE, STRIDE, PADDING};
  float values[V];
#pragma unroll
  for (int i = 0; i < V; ++i) values[i] = __uint_as_float(FILL_BITS);
  if constexpr (RUN % V == 0) {
    if (item.channel < OUT_CHANNELS)
      HOW.sources(table, item.pixel, item.channel, [&](i64 at) {
        const auto loaded = load<V>(x + at);
#pragma unroll
        for (int i = 0; i < V; ++i) values[i] = IS_SUM ? values[i] + loaded[i] : loaded[i];
      });
  } else {
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (item.channel + i < OUT_CHANNELS)
        HOW.sources(table, item.pixel, item.channel + i,
                    [&](i64 at) { values[i] = IS_SUM ? values[i] + widen(x[at]) : widen(x[at]); });
  }
  if constexpr (FACTOR_PIXELS > 0) {
    const auto loaded = load<V>(factors + i64(item.pixel % larger(FACTOR_PIXELS, 1)) * OUT_PITCH + item.channel);
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] *= loaded[i];
  }
  epilogue.write(item.pixel, item.channel, values);
}
