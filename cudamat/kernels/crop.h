// Where a case is cut from its stored image.
#pragma once
#include "philox.h"

struct Cropping {
  int channels, stored_height, stored_width, height, width;
  bool translate, flip;
  int padding;
};

struct Crop {
  int top, left;  // in the stored image, so negative within its padding
  bool mirrored;

  Crop(Cropping how, u64 key, u64 step, int position) {
    const int slack_y = how.stored_height + 2 * how.padding - how.height;
    const int slack_x = how.stored_width + 2 * how.padding - how.width;
    const RandomBits bits = how.translate || how.flip ? philox(key, step, position) : RandomBits{};
    top = (how.translate ? int(u64(bits.word[0]) * (slack_y + 1) >> 32) : slack_y / 2) - how.padding;
    left = (how.translate ? int(u64(bits.word[1]) * (slack_x + 1) >> 32) : slack_x / 2) - how.padding;
    mirrored = how.flip && bits.word[2] & 1;
  }

  bool is_padding(Cropping how, int y, int x) const {
    return how.padding && (u32(top + y) >= u32(how.stored_height) || u32(left + x) >= u32(how.stored_width));
  }

  // The index in the stored row of any other pixel of the crop. The image is mirrored first, then cut.
  int source(Cropping how, int channel, int y, int x) const {
    return (channel * how.stored_height + top + y) * how.stored_width +
           (mirrored ? how.stored_width - 1 - left - x : left + x);
  }
};
