// Recurrent layers: the loop around kernels/recurrent/cells.h.
#pragma once
#include "common/parallel.hpp"
#include "recurrent/cells.h"

namespace cpu {

struct PlainMath {
  using Type = float;
  static float read(float x) { return x; }
  static float written(float x) { return x; }
  static void publish(float* to, float x) { *to = x; }
  static float logistic(float x) { return sigmoid(x); }
  // The second form is faster.
  static float tanh(float x) { return fabsf(x) < 0.25f ? tanhf(x) : 2 * logistic(2 * x) - 1; }
};
using Forward = ForwardCells<PlainMath>;
using Backward = BackwardCells<PlainMath>;

// Runs one pass. `weights` has a row, as long as a published row, for each dot product of each unit. The threads split
// the units.
template <class Cells>
void sweep(Recurrence config, const Cells& cells, const float* weights, int products, i64 depth) {
  constexpr i64 RUN = 16;
  for (int row = 0; row < config.samples; ++row)
    for (int unit = 0; unit < config.hidden; ++unit) cells.start(config, row, unit);
  for (int round = 0; round < Cells::rounds(config); ++round)
    parallel_for(
        ceil_div(config.hidden, RUN), RUN * config.samples * (100 + products * depth / 8), [&](i64 first, i64 last) {
          const int time = Cells::source_time(config, round), start = first * RUN,
                    units = smaller(last * RUN, config.hidden) - start;
          float* sums = scratch(products * config.samples * units);
          for (int i = 0; time >= 0 && i < products; ++i)
            matmul({cells.published() + time * depth, config.steps * depth},
                   {weights + (i * config.hidden + start) * depth, depth, true}, sums + i * config.samples * units,
                   units, config.samples, units, depth);
          for (int row = 0; row < config.samples; ++row)
            for (int unit = 0; unit < units; ++unit) {
              float own[4] = {};
              for (int i = 0; time >= 0 && i < products; ++i) own[i] = sums[(i * config.samples + row) * units + unit];
              cells.finish(config, row, start + unit, round, cells.fetch(config, row, start + unit, round), own);
            }
        });
}

}  // namespace cpu
