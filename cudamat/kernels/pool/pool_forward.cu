// The forward pass of pooling, with one thread per V channels of an output pixel.
// With NORMALIZED, it pools relu(scale * x + shift), from batch norm's coefficients in `table`.
#include "norm/batch_norm.h"
#include "pool/pool.cuh"

extern "C" __global__ void pool_forward(const In* x, const float* table, ArgmaxIndex* argmax, const Epilogue epilogue) {
  grid_dependency_wait();
  const Item<IMAGES * P * Q, V> item;
  if (!item.exists) return;
  Vector<float, V> scale, shift;
  if constexpr (NORMALIZED) {
    scale = load<V>(table + SCALE_ROW * OUT_PITCH + item.channel);
    shift = load<V>(table + SHIFT_ROW * OUT_PITCH + item.channel);
  }
  float values[V];
  int best[V];
#pragma unroll
  for (int i = 0; i < V; ++i) values[i] = is_average(KIND) ? 0 : __uint_as_float(0xFF800000), best[i] = NO_ARGMAX;
  for_each_tap(x, item.pixel, item.channel, [&](int tap, bool inside, const Vector<In, V>& loaded) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float value = NORMALIZED ? fmaf(scale[i], loaded[i], shift[i]) : loaded[i];
      if constexpr (is_average(KIND)) values[i] += inside ? value : 0;
      else if (inside && value > values[i]) values[i] = value, best[i] = tap;
    }
  });
  if constexpr (NORMALIZED) {  // ReLU commutes with max. A window of NaNs has no maximum.
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = best[i] == NO_ARGMAX ? __uint_as_float(0x7FC00000) : larger(values[i], 0.f);
  }
  if constexpr (KIND == FIRST_MAXIMUM) {
    Argmax found;
#pragma unroll
    for (int i = 0; i < V; ++i) found.tap[i] = POSITIVE_ONLY && values[i] <= 0 ? NO_ARGMAX : ArgmaxIndex(best[i]);
    *reinterpret_cast<Argmax*>(argmax + i64(item.pixel) * OUT_PITCH + item.channel) = found;
  }
  if constexpr (is_average(KIND)) {
    const float inverse_area = 1 / window_area(item.pixel / Q % P, item.pixel % Q);
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] *= inverse_area;
  }
  epilogue.write(item.pixel, item.channel, values);
}
