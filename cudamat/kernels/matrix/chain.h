// The plan of a fused chain: elementwise ops of equal size, which run in one pass over memory.
#pragma once
#include "matrix/formulas.h"

// A warp works on a tile of consecutive elements. A slot holds that tile of one operand, in shared memory.
constexpr int CHAIN_TILE = 512, MAX_CHAIN_WARPS = 4;
constexpr int MAX_SLOTS = 24;  // They fill the 48 KiB that a block may use on any GPU.
constexpr int NO_SLOT = 255;

// Returns whether the op needs the kernel's larger variant, which takes longer to compile.
constexpr bool is_rare(int formula, int spread) {
  return formula >= POWER && !(formula >= EXP && formula <= TANH && spread == SCALAR);
}

// The slots of one op. Without a slot, x is the previous op's result, v is the scalar, and `out` is not read.
struct Route {
  u8 x, v, old;
  u8 saved;          // The slot that receives the result, if a later op needs it there.
  u8 is_stored;      // Whether the result goes to memory.
  u8 only_forwards;  // Whether `old`, `saved` and `is_stored` ask for nothing, which saves the kernel two tests.
};

struct Chain {
  Batch batch;
  Route routes[MAX_BATCHED];
  int slot_count, input_count;
  u32 broadcasts;  // A bit for each op whose v is a column, a row or random numbers.
  const float* inputs[MAX_SLOTS];
  u8 input_slots[MAX_SLOTS];
};
