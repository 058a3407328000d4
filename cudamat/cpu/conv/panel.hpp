// The product of scattered pixels and a panel: some columns of the filters, packed so that they are read in order.
#pragma once
#include "conv/indirect_gemm.hpp"

constexpr int TILE_ROWS = 6, WIDEST_PANEL = 64, LINE_FLOATS = 16;

// `length` steps from `step` on, whose values lie side by side from `a` on.
struct Run {
  i64 a, step, length;
};

// For each row, c[row.other + j] = the sum over the runs' steps in [first_step, last_step) of a[row.a + where the step
// lies] * b[step * the kernel's width + j], for j below `columns`. A depthwise kernel reads a[... + j] instead.
struct PanelGemm {
  const float *a, *b;
  float* c;
  const Offsets* rows;
  const Run* runs;
  i64 row_count, run_count, first_step, last_step, columns;
  bool adds_to_c, is_last;
  // The last product of a sum adds these, unless they are null, and then clamps it. `addend` is laid out as `c`.
  const float *bias, *addend;
  float minimum, maximum;
  // What the kernel fetches into the cache as it goes, moving on by `pace` floats for each request.
  const float* upcoming;
  i64 prefetch_stride;
};

struct PanelKernel {
  int width, lanes;
  void (*dense)(PanelGemm&), (*depthwise)(PanelGemm&);
};

// A kernel makes a request for each cache line of the panel that it reads in a step, once in so many steps.
constexpr int STEPS_PER_PREFETCH = 4;

inline i64 widest_vector_for(i64 columns) { return columns > 8 ? 16 : columns > 4 ? 8 : 4; }

// The best kernel to begin `columns` with. With `may_overhang`, it can be wider, by less than one vector.
const PanelKernel& panel_kernel_for(i64 columns, bool may_overhang);
