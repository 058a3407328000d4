// One step of an LSTM with peepholes, run over its cells and samples. `previous` is null at the first step.
#pragma once
#include "routines/routine.h"

namespace routines {

// The gates come in the order i, f, a, o, and the peepholes in the order i, f, o.
struct Lstm {
  i64 cells, samples, samples_are_rows, uses_relu;

  i64 unit(Cell cell) const { return samples_are_rows ? cell.column : cell.row; }
  i64 gate(Cell cell, int which) const {
    return samples_are_rows ? cell.at + which * cells * samples : cell.row + cells * (which + 4 * cell.column);
  }
};

// `gates` holds the pre-activations on entry, and the activations on return. `bias` may be null.
inline void lstm_forward(Cell cell, float* gates, Reusable previous, float* state, float* output,
                         const float* peepholes, const float* bias, Lstm lstm) {
  const float* peephole = peepholes + lstm.unit(cell);
  const auto input = [&](int which) {
    return gates[lstm.gate(cell, which)] + (bias ? bias[lstm.unit(cell) + which * lstm.cells] : 0);
  };
  const float before = previous ? previous[cell.at] : 0;
  const float i = sigmoid(input(0) + peephole[0] * before), f = sigmoid(input(1) + peephole[lstm.cells] * before);
  const float a = lstm.uses_relu ? larger(input(2), 0.f) : tanhf(input(2)), c = f * before + i * a;
  const float o = sigmoid(input(3) + peephole[2 * lstm.cells] * c), activated[] = {i, f, a, o};
  for (int which = 0; which < 4; ++which) gates[lstm.gate(cell, which)] = activated[which];
  state[cell.at] = c, output[cell.at] = o * (lstm.uses_relu ? c : tanhf(c));
}
ROUTINE(lstm_forward);

// `d_state` is the gradient from later steps. `d_whole_state`, unless null, gets that plus the gradient via the output.
inline void lstm_backward(Cell cell, Reusable gates, const float* previous, const float* state, Reusable d_state,
                          const float* d_output, const float* peepholes, float* d_gates, float* d_previous,
                          float* d_whole_state, Lstm lstm) {
  const float* peephole = peepholes + lstm.unit(cell);
  const auto gate = [&](int which) { return gates[lstm.gate(cell, which)]; };
  const float i = gate(0), f = gate(1), a = gate(2), o = gate(3), c = state[cell.at], dh = d_output[cell.at];
  const float shown = lstm.uses_relu ? c : tanhf(c), slope = lstm.uses_relu ? c > 0 : 1 - shown * shown;
  const float d_o = dh * shown * o * (1 - o), dc = d_state[cell.at] + dh * o * slope + d_o * peephole[2 * lstm.cells];
  const float d_i = dc * a * i * (1 - i), d_f = previous ? dc * previous[cell.at] * f * (1 - f) : 0;
  const float gradients[] = {d_i, d_f, dc * i * (lstm.uses_relu ? a > 0 : 1 - a * a), d_o};
  for (int which = 0; which < 4; ++which) d_gates[lstm.gate(cell, which)] = gradients[which];
  if (d_whole_state) d_whole_state[cell.at] = dc;
  if (previous) d_previous[cell.at] = dc * f + d_i * peephole[0] + d_f * peephole[lstm.cells];
}
ROUTINE(lstm_backward);

// Runs with one team per peephole. Samples are rows.
inline void lstm_peephole_gradient(Team team, const float* d_gates, const float* previous, const float* state,
                                   float* d_peepholes, Lstm lstm) {
  const i64 which = team.column / lstm.cells, unit = team.column % lstm.cells;
  const float* seen = which == 2 ? state : previous;
  const float* d_gate = d_gates + (which == 2 ? 3 : which) * lstm.cells * lstm.samples;
  Team::Sum sum = 0;
  for (i64 n = team.rank; seen && n < lstm.samples; n += team.size)
    sum += seen[n + lstm.samples * unit] * d_gate[n + lstm.samples * unit];
  sum = team.sum(sum);
  if (team.rank == 0) d_peepholes[team.column] += sum;
}
ROUTINE(lstm_peephole_gradient);

}  // namespace routines
