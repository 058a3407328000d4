// The loop around kernels/loss/losses.h.
#include "loss/loss.hpp"

void cpu::score(Images x, const float* targets, float* y, float* gradient, double* totals, Scoring how) {
  const int pixels = x.height * x.width;
  parallel_for(x.count, 20 * x.case_size(), [&](i64 first, i64 last) {
    for (i64 row = first; row < last; ++row) {
      const auto offset = [&](int unit) { return row * how.units + unit % pixels * x.channels + unit / pixels; };
      const auto emit = [&](int unit, float output, float dx) {
        if (y) y[offset(unit)] = output;
        if (gradient) gradient[offset(unit)] = dx;
      };
      score_case(
          how, [&](int unit) { return x.data[offset(unit)]; },
          targets ? targets + row * (how.labelled ? 1 : how.units) : nullptr, emit,
          totals ? totals + TOTALS * row : nullptr);
    }
  });
}
