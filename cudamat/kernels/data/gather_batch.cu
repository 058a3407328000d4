// Assembles a batch from stored rows: selects, pads, crops, mirrors, normalizes, adds color noise, and moves channels
// last. Constants: In, V, OUT_PIXELS (per sample), NORMALIZED, PER_CHANNEL, NOISY_COLORS, and those of `Source` in
// ops/batches.py.
#include "common/epilogue.cuh"
#include "data/crop.h"

extern "C" __global__ void gather_batch(const In* __restrict__ rows, const int* __restrict__ order, i64 batches,
                                        const i64* __restrict__ step, const float* __restrict__ mean,
                                        const float* __restrict__ std_dev, const float* __restrict__ noise, u64 key,
                                        const Epilogue epilogue) {
  const Item<BATCH * OUT_PIXELS, V> item;
  if (!item.exists) return;
  constexpr Cropping CONFIG{CHANNELS, STORED_HEIGHT, STORED_WIDTH, HEIGHT, WIDTH, TRANSLATE, FLIP, PADDING, VIEWS};
  const int position = item.pixel / OUT_PIXELS;
  const u32 line = u32(*step) / REPEATS % u32(batches);
  const In* row = rows + i64(order[line * BATCH + position]) * (CHANNELS * STORED_HEIGHT * STORED_WIDTH);
  const Crop crop(CONFIG, key, *step, FIRST_SAMPLE + position);
  float values[V] = {}, z[larger(NOISY_COLORS, 1)];
  draw_color_noise(NOISY_COLORS, key, *step, FIRST_SAMPLE + position, [&](int k, float drawn) { z[k] = drawn; });
#pragma unroll
  for (int i = 0; i < smaller(V, OUT_CHANNELS); ++i) {
    const u32 own_channel = smaller<u32>(item.channel + i, OUT_CHANNELS - 1);
    const u32 channel = OUT_PIXELS == 1 ? own_channel / (HEIGHT * WIDTH) : own_channel;
    const u32 pixel = OUT_PIXELS == 1 ? own_channel % (HEIGHT * WIDTH) : item.pixel % OUT_PIXELS;
    if (crop.is_padding(CONFIG, pixel / WIDTH, pixel % WIDTH)) continue;
    const int source = crop.source(CONFIG, channel, pixel / WIDTH, pixel % WIDTH),
              statistic = PER_CHANNEL ? channel : source;
    values[i] = widen(row[source]);
    if constexpr (NORMALIZED) values[i] = (values[i] - mean[statistic]) / std_dev[statistic];
    const float* mix = noise + channel % larger(NOISY_COLORS, 1) * NOISY_COLORS;
    for (int k = 0; k < NOISY_COLORS; ++k) values[i] += mix[k] * z[k];
  }
  epilogue.write(item.pixel, item.channel, values);
}
