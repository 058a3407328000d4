// One pass of a locally connected layer, with one thread per four outputs. Constants: In, PASS, PIXELS, and the fields
// of `Local`.
#include "common/epilogue.cuh"
#include "conv/local.h"

extern "C" __global__ void local(const In* first, const In* second, const Epilogue epilogue) {
  grid_dependency_wait();
  const Item<PIXELS, 4> item;
  if (!item.exists) return;
  constexpr Local LAYER{SAMPLES, H,        W,        CHANNELS, P,     Q,       FILTERS, R,
                        S,       STRIDE_Y, STRIDE_X, PAD_Y,    PAD_X, X_PITCH, Y_PITCH, FILTER_PITCH};
  const auto read_first = [&](i64 at) { return widen(first[at]); };
  const auto read_second = [&](i64 at) { return widen(second[at]); };
  float values[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (item.channel + i < OUT_CHANNELS)
      values[i] = LAYER.result(PASS, item.pixel, item.channel + i, read_first, read_second);
  epilogue.write(item.pixel, item.channel, values);
}
