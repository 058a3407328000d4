// The loop around kernels/loss/losses.h.
#include "loss/loss.hpp"

void cpu::score(Images x, const float* targets, float* y, float* gradient, double* totals, LossConfig config) {
  const int pixels = x.height * x.width;
  parallel_for(x.count, 20 * x.sample_size(), [&](i64 first, i64 last) {
    for (i64 row = first; row < last; ++row) {
      const auto offset = [&](int unit) { return row * config.units + unit % pixels * x.channels + unit / pixels; };
      const auto emit = [&](int unit, float output, float dx) {
        if (y) y[offset(unit)] = output;
        if (gradient) gradient[offset(unit)] = dx;
      };
      sample_loss(
          config, [&](int unit) { return x.data[offset(unit)]; },
          targets ? targets + row * (config.labeled ? 1 : config.units) : nullptr, emit,
          totals ? totals + TOTALS * row : nullptr);
    }
  });
}
