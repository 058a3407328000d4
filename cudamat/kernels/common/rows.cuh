// Divides a grid into groups of ROW_THREADS threads, each of which reduces one of ROWS rows. A group is part of a warp,
// a warp, or the whole block. The constants come from `Rows` in ops/launching.py.
#pragma once

static_assert(ROW_THREADS <= 32 ? 32 % ROW_THREADS == 0 : ROW_THREADS == THREADS);

struct Row {
  Count<ROWS> number;
  int lane;     // This thread's index in its group.
  bool exists;  // Spare threads repeat the last row, so that they take part in shuffles. They must not write.

  Row() {
    const auto thread = thread_number<i64(ROWS) * ROW_THREADS + THREADS>();
    lane = thread % ROW_THREADS, exists = thread / ROW_THREADS < ROWS;
    number = exists ? thread / ROW_THREADS : ROWS - 1;
  }

  // Returns the combination of the group's values, in a fixed order. Every thread of the block must call it.
  template <class Combine> static float reduce(float value, Combine combine) {
    if constexpr (ROW_THREADS > 32) {
      return block_reduce<THREADS>(value, combine);
    } else {
#pragma unroll
      for (int distance = ROW_THREADS / 2; distance; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
      return value;
    }
  }
};
