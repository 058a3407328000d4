// Philox4x32-10 (Salmon et al., 2011): random bits as a pure function of a key and a counter.
#pragma once
#include "common/portable.h"

struct RandomBits {
  u32 word[4];
};

// Returns 128 random bits. `draw` counts calls or steps, and `index` counts the positions within one.
inline RandomBits philox(u64 key, u64 draw, u64 index) {
  u32 a = u32(index), b = u32(index >> 32), c = u32(draw), d = u32(draw >> 32), k0 = u32(key), k1 = u32(key >> 32);
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64(0xD2511F53u) * a, second = u64(0xCD9E8D57u) * c;
    a = u32(second >> 32) ^ b ^ k0;
    b = u32(second);
    c = u32(first >> 32) ^ d ^ k1;
    d = u32(first);
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

// One draw from CUDAMatrix's random stream. Captured work has a `state`, which holds the seed and the number of draws
// made before this replay.
struct Random {
  const u64* state;
  u64 seed, draw;

  RandomBits bits(u64 index) const { return philox(state ? state[0] : seed, state ? state[1] + draw : draw, index); }
};

// Returns a uniform number in (0, 1].
inline float uniform(u32 bits) { return float((bits >> 8) + 1) * 0x1p-24f; }

// Writes four uniform numbers, or four standard normal ones by the Box-Muller transform.
inline void draw_four(bool normal, RandomBits bits, float (&out)[4]) {
  for (int i = 0; i < 4; ++i) out[i] = uniform(bits.word[i]);
  if (!normal) return;
  for (int i = 0; i < 4; i += 2) {
    const float radius = sqrtf(-2 * logf(out[i])), angle = 6.283185307f * out[i + 1];
    out[i] = radius * cosf(angle), out[i + 1] = radius * sinf(angle);
  }
}
