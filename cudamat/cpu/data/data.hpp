// Batch assembly and targets. Each function has the contract of its op in cudamat/ops.
#pragma once
#include <algorithm>

#include "common/images.hpp"
#include "common/parallel.hpp"
#include "data/boxes.h"

namespace cpu {

struct Rows {
  const void* data;
  bool are_bytes, per_channel;
  const float *mean, *std_dev, *noise;
  int noisy_colors;
};

void gather_batch(Rows rows, const int* order, Cropping cropping, u64 key, u64 step, int first_sample,
                  const Output& out);
void box_targets(const float* boxes, int count, const int* order, Cropping cropping, u64 key, u64 step,
                 int first_sample, ReceptiveFields fields, Images out);
void one_hot(const float* indices, const Output& out);

}  // namespace cpu
