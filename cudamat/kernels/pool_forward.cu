// A thread per V channels of an output pixel.
#include "pool.cuh"

extern "C" __global__ void pool_forward(const In* __restrict__ x, Winner* winners, const Epilogue epilogue) {
  const Item<IMAGES * P * Q, V> item;
  if (!item.exists) return;
  const int image = item.pixel / (P * Q), p = item.pixel / Q % P, q = item.pixel % Q;
  float values[V];
  int best[V];
#pragma unroll
  for (int i = 0; i < V; ++i) values[i] = KIND == AVERAGE ? 0 : __uint_as_float(0xFF800000), best[i] = NO_WINNER;
#pragma unroll UNROLLED
  for (int tap = 0; tap < R * S; ++tap) {
    const int row = p * STRIDE_Y - PAD_Y + tap / S, column = q * STRIDE_X - PAD_X + tap % S;
    const bool inside = (PAD_Y == 0 || u32(row) < H) & (PAD_X == 0 || u32(column) < W);
    // Loading from a safe place, instead of branching, lets all the window's loads be in flight together.
    const auto loaded =
        load<V>(x + i64(inside ? (image * H + row) * W + column : image * H * W) * OUT_PITCH + item.channel);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if constexpr (KIND == AVERAGE) values[i] += inside ? loaded[i] : 0;
      else if (inside && loaded[i] > values[i]) values[i] = loaded[i], best[i] = tap;
    }
  }
  if constexpr (KIND == FIRST_MAXIMUM) {
    Winners found;
#pragma unroll
    for (int i = 0; i < V; ++i) found.tap[i] = POSITIVE_ONLY && values[i] <= 0 ? NO_WINNER : Winner(best[i]);
    *reinterpret_cast<Winners*>(winners + i64(item.pixel) * OUT_PITCH + item.channel) = found;
  }
  if constexpr (KIND == AVERAGE) {
    const float share = 1 / window_area(p, q);
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] *= share;
  }
  epilogue.write(item.pixel, item.channel, values);
}
