// Draws the step's mix, in one thread. Constants: MIXUP, CUTMIX, PROBABILITY, HEIGHT and WIDTH.
#include "augment/occlusion.h"

extern "C" __global__ void augment_draw_mix(const i64* step, Mix* mix, u64 key) {
  *mix = random_mix(MIXUP, CUTMIX, PROBABILITY, HEIGHT, WIDTH, key, *step);
}
