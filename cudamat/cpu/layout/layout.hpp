// Ops that only move values. Each function has the contract of its op in cudamat/ops.
#pragma once
#include "common/images.hpp"
#include "common/parallel.hpp"
#include "layout/rearrangement.h"

namespace cpu {

struct Piece {
  const float* source;
  int source_channels, first, count;
};

void assemble(const std::vector<Piece>& pieces, const Output& out);
void rearrange(Rearrangement how, const float* x, const int* table, float fill, const float* factors, i64 factor_pixels,
               const Output& out);

}  // namespace cpu
