// Assembles a batch from stored rows: selects, pads, crops, mirrors, normalizes, adds color noise, and moves channels
// last. A thread has EACH of a sample's OUT_PIXELS. Other constants: In, V, NORMALIZED, PER_CHANNEL, NOISY_COLORS, and
// those of `Source` in ops/batches.py.
#include "common/epilogue.cuh"
#include "data/crop.h"

extern "C" __global__ void gather_batch(const In* __restrict__ rows, const int* __restrict__ order, i64 batches,
                                        const i64* __restrict__ step, const float* __restrict__ mean,
                                        const float* __restrict__ std_dev, const float* __restrict__ noise, u64 key,
                                        const Epilogue epilogue) {
  constexpr int SPACING = OUT_PIXELS / EACH;
  const Item<BATCH * SPACING, V> item;
  if (!item.exists) return;
  constexpr Cropping CONFIG{CHANNELS, STORED_HEIGHT, STORED_WIDTH, HEIGHT, WIDTH, TRANSLATE, FLIP, PADDING, VIEWS};
  const int position = item.pixel / SPACING;
  const u32 line = u32(*step) / REPEATS % u32(batches);
  const In* row = rows + i64(order[line * BATCH + position]) * (CHANNELS * STORED_HEIGHT * STORED_WIDTH);
  const Crop crop(CONFIG, key, *step, FIRST_SAMPLE + position);
  float values[EACH][V] = {}, z[larger(NOISY_COLORS, 1)];
  draw_color_noise(NOISY_COLORS, key, *step, FIRST_SAMPLE + position, [&](int k, float drawn) { z[k] = drawn; });
  const auto for_each_value = [&](auto visit) {
#pragma unroll
    for (int number = 0; number < EACH * smaller(V, OUT_CHANNELS); ++number) {
      const u32 own_channel = smaller<u32>(item.channel + number / EACH, OUT_CHANNELS - 1);
      const u32 channel = OUT_PIXELS == 1 ? own_channel / (HEIGHT * WIDTH) : own_channel;
      const u32 pixel =
          OUT_PIXELS == 1 ? own_channel % (HEIGHT * WIDTH) : item.pixel % SPACING + number % EACH * SPACING;
      if (!crop.is_padding(CONFIG, pixel / WIDTH, pixel % WIDTH))
        visit(values[number % EACH][number / EACH], channel,
              crop.source(CONFIG, channel, pixel / WIDTH, pixel % WIDTH));
    }
  };
  // All loads come first, because none can move above a division's branch.
  for_each_value([&](float& value, int, int source) { value = widen(row[source]); });
  for_each_value([&](float& value, int channel, int source) {
    const int statistic = PER_CHANNEL ? channel : source;
    if constexpr (NORMALIZED) value = (value - mean[statistic]) / std_dev[statistic];
    const float* mix = noise + channel % larger(NOISY_COLORS, 1) * NOISY_COLORS;
    for (int k = 0; k < NOISY_COLORS; ++k) value += mix[k] * z[k];
  });
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    epilogue.write(position * OUT_PIXELS + item.pixel % SPACING + i * SPACING, item.channel, values[i]);
}
