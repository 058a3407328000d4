// An indirect GEMM, which reads its operands through tables of offsets, so that no im2col copy is needed.
#pragma once
#include "common/portable.h"

// The offsets of a row or a step: in `a`, and in the other matrix that it indexes.
struct Offsets {
  i64 a, other;

  bool operator==(const Offsets& that) const { return a == that.a && other == that.other; }
};

// For each row, c[row.other + j] = the sum over steps of a[row.a + step.a] * b[step.other + j], for j below `columns`.
// A depthwise kernel reads a[row.a + step.a + j] instead. A kernel reads its whole width, even beyond `columns`.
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

// Returns the best kernel for the first of `columns` columns. With `may_overhang`, it can be a single wider vector.
const IndirectKernel& kernel_for(i64 columns, bool may_overhang);
