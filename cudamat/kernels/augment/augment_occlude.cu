// Erases and mixes a batch of HEIGHT x WIDTH images. With IS_FLAT, a sample is one pixel, whose channels are in the
// order [channel][y][x]. Other constants: BATCH, MIXES, ERASES, In, PIXELS and V.
#include "augment/occlusion.h"
#include "common/epilogue.cuh"

extern "C" __global__ void augment_occlude(const In* x, const Mix* mix, const Erasure* erasures,
                                           const Epilogue epilogue) {
  grid_dependency_wait();
  constexpr u32 AREA = HEIGHT * WIDTH, SAMPLE_PIXELS = IS_FLAT ? 1 : AREA;
  const Item<PIXELS, V> item;
  if (!item.exists) return;
  const u32 own_pixel = item.pixel % SAMPLE_PIXELS;
  const Occlusion occlusion(item.pixel / SAMPLE_PIXELS, BATCH, MIXES ? mix : nullptr, ERASES ? erasures : nullptr);
  const auto own = load<V>(x + i64(item.pixel) * OUT_PITCH + item.channel);
  const auto other = load<V>(x + (i64(occlusion.partner) * SAMPLE_PIXELS + own_pixel) * OUT_PITCH + item.channel);
  float values[V];
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const u32 unit = item.channel + i, channel = IS_FLAT ? unit / AREA : unit,
              pixel = IS_FLAT ? unit % AREA : own_pixel;
    values[i] = occlusion.applied(own[i], other[i], channel, pixel / WIDTH, pixel % WIDTH);
  }
  epilogue.write(item.pixel, item.channel, values);
}
