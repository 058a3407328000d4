// Computes a localizer's targets, with one thread per position of each sample. The constants come from ops/boxes.py.
#include "data/boxes.h"

extern "C" __global__ void box_targets(const float* boxes, const int* order, i64 batches, const i64* step, u64 key,
                                       float* targets) {
  constexpr Cropping CONFIG{CHANNELS, STORED_HEIGHT, STORED_WIDTH, HEIGHT, WIDTH, TRANSLATE, FLIP, PADDING, VIEWS};
  constexpr ReceptiveFields FIELDS{ROWS, COLUMNS, {Y_START, Y_STRIDE, Y_SIZE}, {X_START, X_STRIDE, X_SIZE}, UNIT};
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, slot = thread / (ROWS * COLUMNS);
  if (slot >= BATCH) return;
  const int position = thread % (ROWS * COLUMNS);
  const float* own = boxes + i64(order[*step / REPEATS % batches * BATCH + slot]) * 4 * BOXES;
  FIELDS.write_targets(own, BOXES, CONFIG, Crop(CONFIG, key, *step, FIRST_SAMPLE + slot), position,
                       targets + slot * PITCH);
  if (position == 0)
    for (int padding = 4 * ROWS * COLUMNS; padding < PITCH; ++padding) targets[slot * PITCH + padding] = 0;
}
