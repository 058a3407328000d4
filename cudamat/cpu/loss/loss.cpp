// The loop around kernels/loss/losses.h.
#include "loss/loss.hpp"

void cpu::score(Images x, const float* targets, float* y, float* gradient, double* totals, LossConfig config,
                const float* weights, int weight_count, const Mix* mix) {
  const int pixels = x.height * x.width;
  const auto targets_of = [&](i64 row) {
    return targets ? targets + row * (config.labeled ? 1 : config.units) : nullptr;
  };
  const auto weight_of = [&](int unit) { return weights[unit / (config.units / weight_count)]; };
  parallel_for(x.count, 20 * x.sample_size(), [&](i64 first, i64 last) {
    for (i64 row = first; row < last; ++row) {
      const auto offset = [&](int unit) { return row * config.units + unit % pixels * x.channels + unit / pixels; };
      const auto emit = [&](int unit, float output, float dx) {
        if (y) y[offset(unit)] = output;
        if (gradient) gradient[offset(unit)] = dx;
      };
      sample_loss(
          config, [&](int unit) { return x.data[offset(unit)]; },
          MixedTargets<const float*>(targets_of, row, x.count, mix), weight_of, emit,
          totals ? totals + TOTALS * row : nullptr);
    }
  });
}
