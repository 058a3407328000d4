// Describes how one step mixes its samples. The images and the losses both follow it.
#pragma once
#include "common/portable.h"

struct Box {
  int top, left, height, width;

  bool contains(int y, int x) const { return u32(y - top) < u32(height) && u32(x - left) < u32(width); }
};

struct Mix {   // Its size is MIX_WORDS in ops/augmentation.py.
  float kept;  // the fraction of each sample that stays its own
  int is_cutmix;
  Box pasted;

  float kept_at(int y, int x) const { return is_cutmix ? !pasted.contains(y, x) : kept; }
};

// Neighbors pair up, so that the pairs do not depend on how ranks split a batch. An odd one out pairs with itself.
inline int partner_of(int sample, int samples) { return smaller(sample ^ 1, samples - 1); }
