// Gives a block one of the PARTS parts of an image of the batch. Each of a sample's FRAMES frames is an image, and they
// share the sample's draw. The constants come from `_adjusted` in ops/augmentation.py.
#pragma once
#include "augment/adjustments.h"

constexpr int PIXELS = HEIGHT * WIDTH, IMAGE_BYTES = COLORS * PIXELS, BINS = COLORS * LEVELS;

struct ImagePart {
  static constexpr int SIZE = ceil_div(PIXELS, PARTS);
  const i64 image = blockIdx.x;
  const int sample = blockIdx.x / FRAMES, first = blockIdx.y * SIZE, end = smaller(first + SIZE, int(PIXELS));
  const Adjustment adjustment;
  const u8* in;

  ImagePart(const u8* rows, const int* order, i64 step, u64 key)
      : adjustment(POLICY, {COLORS, HEIGHT, WIDTH, IS_BGR}, JITTER, philox(key, step, FIRST_SAMPLE + sample)) {
    const i64 row = order[u32(step) / REPEATS % LINES * BATCH + sample];
    in = rows + (row * FRAMES + blockIdx.x % FRAMES) * IMAGE_BYTES;
  }
};
