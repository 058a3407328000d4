// Draws and applies what covers a normalized image: random erasing, mixup and CutMix.
#pragma once
#include "augment/mix.h"
#include "augment/random.h"

// `mixup` and `cutmix` are alphas, of which one may be 0.
inline Mix random_mix(float mixup, float cutmix, float probability, int height, int width, u64 key, u64 step) {
  const RandomBits bits = philox(key, step, 0);
  if (uniform(bits.word[0]) > probability) return {1, false, {}};
  const bool is_cutmix = mixup == 0 || (cutmix > 0 && bits.word[1] & 1);
  const float kept = symmetric_beta(is_cutmix ? cutmix : mixup, key, step);
  if (!is_cutmix) return {kept, false, {}};
  // The box may have its center anywhere, so the image's edges often cut it, and less is pasted than was drawn.
  const float side = sqrtf(1 - kept);
  const int y = below(height, bits.word[2]), x = below(width, bits.word[3]);
  const int half_height = int(height * side) / 2, half_width = int(width * side) / 2;
  const int top = larger(y - half_height, 0), left = larger(x - half_width, 0);
  const Box box{top, left, smaller(y + half_height, height) - top, smaller(x + half_width, width) - left};
  return {1 - float(box.height * box.width) / float(height * width), true, box};
}

struct Erasure {  // Its size is ERASURE_WORDS in ops/augmentation.py.
  Box box;
  u64 noise_key;

  // Returns the value of a sample's element, which is noise inside the box.
  float applied(float value, int channel, int y, int x) const {
    return box.contains(y, x) ? standard_normal(philox(noise_key, channel, u64(y) << 32 | x)) : value;
  }
};

// The box covers 2% to a third of the image, and its aspect ratio is log-uniform from 0.3 to 1 / 0.3.
inline Erasure random_erasure(float probability, int height, int width, u64 key, u64 step, u32 sample) {
  constexpr int MAX_ATTEMPTS = 10;
  const RandomBits first = philox(key, step, sample);
  if (uniform(first.word[0]) > probability) return {};
  for (u64 attempt = 1; attempt <= MAX_ATTEMPTS; ++attempt) {
    const RandomBits bits = philox(key, step, attempt << 32 | sample);
    const float area = (0.02f + (1.f / 3 - 0.02f) * uniform(bits.word[0])) * height * width;
    const float ratio = expf(1.2039728f * (2 * uniform(bits.word[1]) - 1));
    const int lines = int(sqrtf(area * ratio) + 0.5f), columns = int(sqrtf(area / ratio) + 0.5f);
    if (lines < height && columns < width) {
      const int top = below(height - lines + 1, bits.word[2]), left = below(width - columns + 1, bits.word[3]);
      return {{top, left, lines, columns}, u64(first.word[1]) << 32 | first.word[2]};
    }
  }
  return {};
}

// Holds all that covers one sample. Either pointer may be null.
struct Occlusion {
  int partner;
  Mix mix;
  Erasure own_erasure, partner_erasure;

  Occlusion(int sample, int samples, const Mix* drawn, const Erasure* erasures)
      : partner(drawn ? partner_of(sample, samples) : sample),
        mix(drawn ? *drawn : Mix{1, false, {}}),
        own_erasure(erasures ? erasures[sample] : Erasure{}),
        partner_erasure(erasures ? erasures[partner] : Erasure{}) {}

  // Takes the sample's and its partner's values of an element.
  float applied(float own, float other, int channel, int y, int x) const {
    const float kept = mix.kept_at(y, x);
    own = own_erasure.applied(own, channel, y, x);
    return kept == 1 ? own : kept * own + (1 - kept) * partner_erasure.applied(other, channel, y, x);
  }
};
