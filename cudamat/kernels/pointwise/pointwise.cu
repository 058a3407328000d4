// Applies an epilogue alone. Constants: In, PIXELS and V.
#include "common/epilogue.cuh"

extern "C" __global__ void pointwise(const In* x, const Epilogue epilogue) {
  grid_dependency_wait();
  const Item<PIXELS, V> item;
  if (!item.exists) return;
  const auto loaded = load<V>(x + i64(item.pixel) * OUT_PITCH + item.channel);
  float values[V];
#pragma unroll
  for (int i = 0; i < V; ++i) values[i] = loaded[i];
  epilogue.write(item.pixel, item.channel, values);
}
