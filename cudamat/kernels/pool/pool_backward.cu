// The backward pass of pooling. A thread takes V channels of an input pixel and gathers from the windows that cover it,
// so no atomics are needed. With NORMALIZED, it also applies batch norm's backward pass, from its input x and its
// coefficients in `table`.
#include "norm/batch_norm.h"
#include "pool/pool.cuh"

constexpr int DOWN = smaller(ceil_div(R, STRIDE_Y), P), ACROSS = smaller(ceil_div(S, STRIDE_X), Q);

extern "C" __global__ void pool_backward(const In* dy, const In* x, const In* y, const ArgmaxIndex* argmax,
                                         const float* table, const Epilogue epilogue) {
  grid_dependency_wait();
  const Item<IMAGES * H * W, V> item;
  if (!item.exists) return;
  const int image = item.pixel / (H * W), row = item.pixel / W % H + PAD_Y, column = item.pixel % W + PAD_X;
  const auto operands = epilogue.fetch<V>(item.pixel, item.channel);
  Vector<In, V> own;
  if constexpr (KIND == EVERY_MAXIMUM || NORMALIZED) own = load<V>(x + i64(item.pixel) * OUT_PITCH + item.channel);
  float sums[V] = {};
#pragma unroll UNROLL_FACTOR
  for (int window = 0; window < DOWN * ACROSS; ++window) {
    const int p = smaller(int(u32(row) / STRIDE_Y), P - 1) - window / ACROSS;
    const int q = smaller(int(u32(column) / STRIDE_X), Q - 1) - window % ACROSS;
    const int r = row - p * STRIDE_Y, s = column - q * STRIDE_X;
    const bool covers = (p >= 0) & (q >= 0) & (r < R) & (s < S);
    const i64 at = i64((image * P + p) * Q + q) * OUT_PITCH + item.channel;
    Vector<In, V> gradient = {}, maximum = {};
    Argmax found = {};
    if (covers) {
      gradient = load<V>(dy + at);
      if constexpr (KIND == EVERY_MAXIMUM) maximum = load<V>(y + at);
      if constexpr (KIND == FIRST_MAXIMUM) found = *reinterpret_cast<const Argmax*>(argmax + at);
    }
    const float inverse_area = is_average(KIND) && covers ? 1 / window_area(p, q) : 0;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if constexpr (is_average(KIND)) sums[i] += inverse_area * gradient[i];
      else if (KIND == EVERY_MAXIMUM ? own[i] == maximum[i] : found.tap[i] == r * S + s) sums[i] += gradient[i];
    }
  }
  if constexpr (NORMALIZED) {
    const auto line = [&](int number) { return load<V>(table + number * OUT_PITCH + item.channel); };
    const auto scale = line(SCALE_ROW), shift = line(SHIFT_ROW), second_scale = line(SECOND_SCALE_ROW);
#pragma unroll
    for (int i = 0; i < V; ++i) sums[i] = fmaf(scale[i], sums[i], fmaf(second_scale[i], own[i], shift[i]));
  }
  epilogue.write(item.pixel, item.channel, sums, operands);
}
