// Dynamic loss scaling. The contract is in ops/loss_scale.py, which mirrors these numbers and structs.
#pragma once
#include "common/thread_group.h"
#include "optimizer/update_rule.h"

constexpr float MIN_LOSS_SCALE = 0x1p-16f, MAX_LOSS_SCALE = 0x1p32f;
constexpr i64 GROWTH_INTERVAL = 2000;

struct LossScale {
  float* scale;  // It is null if the loss is not scaled.
  i64 *skips, *finite_steps, *skipped_steps;

  void advance(bool is_finite) const {
    *skips = !is_finite, *skipped_steps += !is_finite;
    *finite_steps = is_finite ? (*finite_steps + 1) % GROWTH_INTERVAL : 0;
    if (!is_finite) *scale = larger(*scale / 2, MIN_LOSS_SCALE);
    else if (*finite_steps == 0) *scale = smaller(*scale * 2, MAX_LOSS_SCALE);
  }
};

// Spans of a buffer, in 32-bit words, and their copies. A span's `tensor` is its position in `saved`.
struct Rollback {
  const Span* spans;
  u32 *live, *saved;
  const i64* skips;  // If it is null, the spans are saved. Otherwise they are restored, if it is set.

  // Copies one span, and calls `restored(index)` for each word of `live` that this thread writes.
  template <class Restored> void copy(i64 number, Restored restored) const {
    if (skips && !*skips) return;
    const ThreadGroup group;
    const Span span = spans[number];
    for (i64 i = group.rank; i < span.length; i += group.size) {
      if (!skips) saved[span.tensor + i] = live[span.start + i];
      else live[span.start + i] = saved[span.tensor + i], restored(span.start + i);
    }
  }
};
