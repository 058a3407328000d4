// The forward or backward pass of Gaussian dropout. Constants: In, Gradient, PIXELS, BACKWARD, STD_DEV and LIMIT.
#include "common/epilogue.cuh"
#include "pointwise/gaussian_dropout.h"

extern "C" __global__ void gaussian_dropout(const In* x, const Gradient* dy, const i64* step, u64 key,
                                            const Epilogue epilogue) {
  const Item<PIXELS, 4> item;
  if (!item.exists) return;
  const i64 at = i64(item.pixel) * OUT_PITCH + item.channel;
  const auto inputs = load<4>(x + at);
  const auto gradients = BACKWARD ? load<4>(dy + at) : Vector<Gradient, 4>{};
  float values[4] = {gradients[0], gradients[1], gradients[2], gradients[3]};
  const GaussianDropout dropout{STD_DEV, LIMIT, key, u64(*step)};
  dropout.apply(BACKWARD, item.pixel, OUT_CHANNELS, item.channel, [&](int i) { return inputs[i]; }, values);
  epilogue.write(item.pixel, item.channel, values);
}
