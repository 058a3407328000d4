// A matrix product whose factors are gathered through tables of offsets, so that patches need never be copied.
#pragma once
#include "common/portable.h"

// Where a row or a step lies: in `a`, and in the other matrix that it indexes.
struct Offsets {
  i64 a, other;

  bool operator==(const Offsets& that) const { return a == that.a && other == that.other; }
};

// For each row, c[row.other + j] = the sum over steps of a[row.a + step.a] * b[step.other + j], for j below `columns`.
// A depthwise kernel reads a[row.a + step.a + j] instead. A kernel reads for its whole width, even if that is more.
struct IndirectGemm {
  const float *a, *b;
  float* c;
  const Offsets *rows, *steps;
  i64 row_count, step_count, columns;
  bool adds_to_c;
};

struct IndirectKernel {
  int width, lanes;
  void (*dense)(const IndirectGemm&), (*depthwise)(const IndirectGemm&);
};

// The best kernel to begin `columns` with. With `may_overhang`, that can be a single vector which is wider.
const IndirectKernel& kernel_for(i64 columns, bool may_overhang);
