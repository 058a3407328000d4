// Adds the PARTS rows of sums that pixel_loss.cu wrote for a sample to its totals. A block has a sample, and a thread
// for each of the COLUMNS.
#include "loss/pixel_loss.h"

extern "C" __global__ void pixel_loss_totals(const float* __restrict__ parts, double* totals) {
  const i64 sample = blockIdx.x;
  add_parts(parts + sample * PARTS * COLUMNS, PARTS, COLUMNS, threadIdx.x, totals + sample * COLUMNS);
}
