// Operations on whole blocks of column-major matrices. A pitch is the distance between columns.
#pragma once
#include "common/portable.h"

// A copy, or a transposed copy. `rows` and `columns` are the source's.
struct Block {
  const float* source;
  float* to;
  i64 source_pitch, to_pitch, rows, columns;
  int transpose;
};

// A batched GEMM: c (m x n) = alpha * a * b + beta * c. With `tf32`, a GPU may round a and b to 10 mantissa bits.
struct Gemm {
  const float *a, *b;
  float* c;
  i64 m, n, k, a_pitch, b_pitch, c_pitch;
  i64 count, a_step, b_step, c_step;  // the batch size, and the strides between consecutive matrices
  float alpha, beta;
  int transpose_a, transpose_b, tf32;
};
