// Chooses a sample's crop of its stored image.
#pragma once
#include "common/philox.h"

struct Cropping {
  int channels, stored_height, stored_width, height, width;
  bool translate, flip;
  int padding, views;
};

struct Crop {
  int top, left;  // relative to the stored image, so negative within its padding
  bool mirrored;

  Crop(Cropping config, u64 key, u64 step, int position) {
    const int slack_y = config.stored_height + 2 * config.padding - config.height;
    const int slack_x = config.stored_width + 2 * config.padding - config.width;
    const RandomBits bits = config.translate || config.flip ? philox(key, step, position) : RandomBits{};
    const u32 view = u32(step) % config.views, corner = view % 5;  // the center, then clockwise from the top left
    const int fixed_top = !corner ? slack_y / 2 : corner < 3 ? 0 : slack_y;
    const int fixed_left = !corner ? slack_x / 2 : corner == 2 || corner == 3 ? slack_x : 0;
    top = (config.translate ? int(u64(bits.word[0]) * (slack_y + 1) >> 32) : fixed_top) - config.padding;
    left = (config.translate ? int(u64(bits.word[1]) * (slack_x + 1) >> 32) : fixed_left) - config.padding;
    mirrored = config.flip ? bits.word[2] & 1 : view >= 5;
  }

  bool is_padding(Cropping config, int y, int x) const {
    return config.padding && (u32(top + y) >= u32(config.stored_height) || u32(left + x) >= u32(config.stored_width));
  }

  // Returns the index in the stored row of a crop pixel that is not padding. The image is mirrored, and then cropped.
  int source(Cropping config, int channel, int y, int x) const {
    return (channel * config.stored_height + top + y) * config.stored_width +
           (mirrored ? config.stored_width - 1 - left - x : left + x);
  }
};

// Calls add(k, z) with each of a sample's standard normal numbers for color noise.
template <class Add> inline void draw_color_noise(int colors, u64 key, u64 step, int position, Add add) {
  for (int first = 0; first < colors; first += 4) {
    float z[4];
    // The counter differs from those of the crops.
    draw_four(true, philox(key, step, u64(1 + first) << 32 | position), z);
    for (int i = 0; i < smaller(4, colors - first); ++i) add(first + i, z[i]);
  }
}
