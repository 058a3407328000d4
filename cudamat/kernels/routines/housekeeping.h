// Routines for captured work and for exchanging arrays with other libraries.
#pragma once
#include "routines/routine.h"

namespace routines {

// Ends a replay, so that the next one draws new numbers. See Random.
inline void count_draws(Cell, u64* state, i64 draws) { state[1] += draws; }
ROUTINE(count_draws);

inline void gather_strided(Cell cell, const float* source, float* out, i64 first, i64 row_stride, i64 column_stride) {
  out[cell.at] = source[first + cell.row * row_stride + cell.column * column_stride];
}
ROUTINE(gather_strided);

}  // namespace routines
