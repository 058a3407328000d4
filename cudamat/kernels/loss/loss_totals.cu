// Adds up the PARTS partial sums that loss.cu wrote for each sample, in a block for each. Other constants: LOSS, METRIC
// and THREADS.
#include "loss/losses.h"

extern "C" __global__ __launch_bounds__(THREADS) void loss_totals(const UnitSums* parts, double* totals) {
  const ThreadGroup group;
  UnitSums own = {};
  for (int number = group.rank; number < PARTS; number += THREADS) {
    const UnitSums part = parts[i64(blockIdx.x) * PARTS + number];
    own.loss += part.loss, own.metric += part.metric, own.counted += part.counted;
  }
  const UnitSums sums{group.sum(own.loss), group.sum(own.metric), group.sum(own.counted)};
  if (group.rank == 0) add_to_totals(LOSS, METRIC, sums, false, totals + i64(TOTALS) * blockIdx.x);
}
