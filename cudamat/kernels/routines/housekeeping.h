// Routines for captured work and for exchanging arrays with other libraries.
#pragma once
#include "routines/routine.h"

namespace routines {

// Ends a replay, so that the next one draws new numbers. See Random.
inline void count_draws(Cell, u64* state, i64 draws) { state[1] += draws; }
ROUTINE(count_draws);

}  // namespace routines
