// Resamples images of H x W pixels to P x Q, with one thread per V channels of an output pixel, which reads R x S taps.
// `starts` has the first tap of each output row and then of each column, and `weights` their R or S weights. A tap
// whose weight is 0 is not read. Other constants: In and PIXELS.
#include "common/epilogue.cuh"

constexpr int ROWS_UNROLLED = R * S <= 16 ? R : S == 1 ? 8 : 1, COLUMNS_UNROLLED = smaller(S, 8);

extern "C" __global__ void resize(const In* x, const int* starts, const float* weights, const Epilogue epilogue) {
  grid_dependency_wait();
  const Item<PIXELS, V> item;
  if (!item.exists) return;
  const u32 image = item.pixel / (P * Q), p = item.pixel / Q % P, q = item.pixel % Q;
  const float *of_row = weights + i64(p) * R, *of_column = weights + i64(P) * R + i64(q) * S;
  const In* corner = x + ((i64(image) * H + starts[p]) * W + starts[P + q]) * OUT_PITCH + item.channel;
  const auto operands = epilogue.fetch<V>(item.pixel, item.channel);
  float sums[V] = {};
#pragma unroll ROWS_UNROLLED
  for (int r = 0; r < R; ++r)
#pragma unroll COLUMNS_UNROLLED
    for (int s = 0; s < S; ++s) {
      const float weight = of_row[r] * of_column[s];
      Vector<In, V> loaded = {};
      if (weight != 0) loaded = load<V>(corner + (i64(r) * W + s) * OUT_PITCH);
#pragma unroll
      for (int i = 0; i < V; ++i) sums[i] = fmaf(weight, loaded[i], sums[i]);
    }
  epilogue.write(item.pixel, item.channel, sums, operands);
}
