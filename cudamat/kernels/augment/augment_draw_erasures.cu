// Draws each sample's erased box, in a thread for each. Constants: BATCH, FIRST_SAMPLE, PROBABILITY, HEIGHT and WIDTH.
#include "augment/occlusion.h"

extern "C" __global__ void augment_draw_erasures(const i64* step, Erasure* erasures, u64 key) {
  const u32 sample = thread_number<BATCH>();
  if (sample < BATCH) erasures[sample] = random_erasure(PROBABILITY, HEIGHT, WIDTH, key, *step, FIRST_SAMPLE + sample);
}
