// What loops.pyx calls. Each function has the contract of the op of the same name in cudamat/ops.
#pragma once
#include "crop.h"
#include "formulas.h"
#include "images.hpp"
#include "losses.h"
#include "parallel.hpp"
#include "reductions.h"
#include "update_rule.h"

namespace cpu {

// conv.cpp
void conv_forward(Images x, const float* filters, const Output& y, Window window);
void conv_input_gradient(Images dy, const float* filters, const Output& dx, Window window);
void conv_weight_gradient(Images x, Images dy, const Output& dw, Window window);
void bias_gradient(Images dy, const Output& db);

// pool.cpp
void pool_forward(Images x, const Output& y, Window window, bool average);
void pool_backward(Images dy, const float* x, const float* y, const Output& dx, Window window, bool average);

// norm.cpp. `dy` is null for the forward pass.
void response_norm(const float* x, const float* dy, const Output& out, int size, float add_scale, float power,
                   bool blocked);

// step.cpp
struct Rows {
  const void* data;
  bool are_bytes, per_channel;
  const float *mean, *deviation;
};
struct Parameters {
  const float* gradients;
  float *weights, *velocities, *histories;
};
void pointwise(const float* x, const Output& out);
void gather_batch(Rows rows, const int* order, Cropping cropping, u64 key, u64 step, const Output& out);
void score(Images x, const float* targets, float* y, float* gradient, double* totals, Scoring scoring);
void update_weights(const Span* spans, i64 count, const Rule* rules, const Pace* paces, Parameters state,
                    bool looking_ahead);

// matrix.cpp, on column-major matrices
void elementwise(int formula, int spread, const Elementwise& op);
void reduce(int reducer, const Reduction& op);
void random_fill(bool normal, float* out, i64 size, u64 seed, u64 draw);
void copy_block(const float* from, i64 from_pitch, float* to, i64 to_pitch, i64 rows, i64 columns, bool transpose);
void gemm(bool transpose_a, bool transpose_b, i64 m, i64 n, i64 k, float alpha, const float* a, i64 lda, const float* b,
          i64 ldb, float beta, float* c);

}  // namespace cpu
