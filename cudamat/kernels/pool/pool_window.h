// What both back ends' pools agree on.
#pragma once
#include "common/portable.h"

enum Kind { AVERAGE, EVERY_MAXIMUM, FIRST_MAXIMUM, PADDED_AVERAGE };  // as in ops/pool.py

constexpr bool is_average(int kind) { return kind == AVERAGE || kind == PADDED_AVERAGE; }

// Along one axis: how many of the taps from `start` on an average counts.
inline int counted_taps(int kind, int start, int taps, int extent, int padding_after) {
  if (kind == PADDED_AVERAGE) return smaller(taps, extent + padding_after - start);
  return smaller(start + taps, extent) - larger(start, 0);
}
