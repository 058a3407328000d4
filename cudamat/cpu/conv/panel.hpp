// The GEMM of scattered pixels and a panel: some columns of the filters, packed in the order in which they are read.
#pragma once
#include "conv/indirect_gemm.hpp"
#include "conv/tile_epilogue.hpp"

constexpr int TILE_ROWS = 6, WIDEST_PANEL = 64, LINE_FLOATS = 16;

// `length` steps starting at `step`, whose values are contiguous starting at `a`.
struct Run {
  i64 a, step, length;
};

// For each row, c[row.other + column + j] = the sum over the runs' steps in [first_step, last_step) of a[row.a + where
// the step lies] * b[step * the kernel's width + j], for j below `columns`. If the columns fill at least one vector,
// the last vector of a row of b holds the last columns, and so may repeat some of the vector before it.
struct PanelGemm {
  const float *a, *b;
  float* c;
  const Offsets* rows;
  const Run* runs;
  i64 row_count, run_count, first_step, last_step, column, columns;
  bool adds_to_c, is_last;
  TileEpilogue epilogue;  // The last pass applies it.
  // The kernel prefetches from here as it runs, advancing by `prefetch_stride` floats each time.
  const float* upcoming;
  i64 prefetch_stride;
};

struct PanelKernel {
  int width, lanes;
  void (*multiply)(PanelGemm&);
};

// Once in this many steps, a kernel issues one prefetch for each cache line in a row of the panel.
constexpr int STEPS_PER_PREFETCH = 4;

// Returns the stride by which a kernel prefetches `size` floats while its tiles run `steps` steps in all.
inline i64 prefetch_stride_for(i64 size, i64 steps, i64 width) {
  const i64 prefetches = steps / STEPS_PER_PREFETCH * ceil_div<i64>(width, LINE_FLOATS) + 1;
  return smaller<i64>(ceil_div(size, prefetches), LINE_FLOATS);
}

inline i64 widest_vector_for(i64 columns) { return columns > 8 ? 16 : columns > 4 ? 8 : 4; }

// Returns the best kernel for the first of `columns` columns. It can be wider by less than a vector.
const PanelKernel& panel_kernel_for(i64 columns);
