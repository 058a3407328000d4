// The kinds of pooling and their window sizes, for both back ends.
#pragma once
#include "common/portable.h"

enum Kind { AVERAGE, EVERY_MAXIMUM, FIRST_MAXIMUM, PADDED_AVERAGE };  // Mirrors ops/pool.py.

constexpr bool is_average(int kind) { return kind == AVERAGE || kind == PADDED_AVERAGE; }

// Returns how many of the taps from `start` an average counts, along one axis.
inline int counted_taps(int kind, int start, int taps, int extent, int padding_after) {
  if (kind == PADDED_AVERAGE) return smaller(taps, extent + padding_after - start);
  return smaller(start + taps, extent) - larger(start, 0);
}
