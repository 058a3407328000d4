// Divides packed filters into panels, and their GEMM among threads.
#pragma once
#include <vector>

#include "common/parallel.hpp"
#include "conv/panel.hpp"

// The output channels that one kernel computes, the first source channel that they read, and the panel's offset. A
// panel has one row per step, and a step is one tap of one channel of a group.
struct Panel {
  i64 column, columns, channel, start;
  const PanelKernel* kernel;
};

inline std::vector<Panel> panels_of(Images filters, int groups) {
  const i64 per_group = filters.count / groups;
  std::vector<Panel> panels;
  for (i64 column = 0, start = 0; column < filters.count; column += panels.back().columns) {
    const i64 left = per_group - column % per_group;
    const PanelKernel& kernel = panel_kernel_for(left);
    panels.push_back({column, smaller<i64>(kernel.width, left), column / per_group * filters.channels, start, &kernel});
    start += kernel.width * filters.sample_size();
  }
  return panels;
}

// Calls body(first_row, last_row, first_panel, last_panel) for blocks of at most `block_rows` rows, by slices of the
// panels, such that the busiest thread has the least work. `last_panel` is inclusive. A row has `depth` steps, and each
// value that it loads serves `taps` rows.
template <class Body>
void for_each_block(i64 rows, i64 block_rows, const std::vector<Panel>& panels, i64 depth, i64 taps, const Body& body) {
  constexpr i64 FETCH_COST = 16;  // the cost of loading a value, in multiplications
  const i64 count = panels.size(), columns = panels.back().column + panels.back().columns;
  i64 best_blocks = 1, best_slices = 1;
  double min_cost = INFINITY;
  for (i64 slices = 1; slices <= smaller<i64>(count, thread_count); ++slices) {
    const i64 rounds = ceil_div(ceil_div(rows, block_rows) * slices, i64(thread_count));
    const i64 blocks = smaller(rounds * thread_count / slices, rows);
    const i64 width = smaller<i64>(ceil_div(count, slices) * panels[0].columns, columns);
    const double cost = rounds * (ceil_div(rows, blocks) + FETCH_COST) * (width + double(FETCH_COST) / taps);
    if (cost < min_cost) min_cost = cost, best_blocks = blocks, best_slices = slices;
  }
  const i64 blocks = best_blocks, slices = best_slices;
  parallel_tasks(blocks * slices, (rows / blocks + FETCH_COST) * depth * columns / slices / 8, [&](i64 task) {
    const i64 block = task / slices, slice = task % slices;
    body(rows * block / blocks, rows * (block + 1) / blocks, &panels[count * slice / slices],
         &panels[count * (slice + 1) / slices - 1]);
  });
}
