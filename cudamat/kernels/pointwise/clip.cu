// Clips x or, with BACKWARD, takes dy back through the clip. Other constants: LOW_BITS, HIGH_BITS, In, Gradient, PIXELS
// and V.
#include "common/epilogue.cuh"
#include "pointwise/clip.h"

extern "C" __global__ void clip(const In* x, const Gradient* dy, const Epilogue epilogue) {
  grid_dependency_wait();
  const Item<PIXELS, V> item;
  if (!item.exists) return;
  const Clip bounds(LOW_BITS, HIGH_BITS);
  const i64 at = i64(item.pixel) * OUT_PITCH + item.channel;
  const auto inputs = load<V>(x + at);
  const auto gradients = BACKWARD ? load<V>(dy + at) : Vector<Gradient, V>{};
  float values[V];
#pragma unroll
  for (int i = 0; i < V; ++i)
    values[i] = BACKWARD ? bounds.backward(inputs[i], gradients[i]) : bounds.forward(inputs[i]);
  epilogue.write(item.pixel, item.channel, values);
}
