// The loop around kernels/optimizer/average.h. `out` is the average.
#include "optimizer/average.h"

#include "common/registry.hpp"

static void update_average(const Constants& constants, const Output& out, const float* values, const i64* count,
                           const i64* skips) {
  if (skips && *skips) return;
  const float rate = average_rate(*count, constants.at("PERIOD"), constants.at("POWER"), constants.at("MIN_RATE"));
  parallel_for(constants.at("LENGTH"), 1, [rate, values, average = out.data](i64 first, i64 last) {
    [[maybe_unused]] const FlushDenormals
        flushing{};  // The average of a weight that has reached 0 decays to denormals.
    for (i64 i = first; i < last; ++i) average[i] = averaged(average[i], values[i], rate);
  });
}
REGISTER_LOOP(update_average);
