// Where each value of a rearranged image comes from. The kinds are described in ops/rearrange.py.
#pragma once
#include "common/portable.h"

enum Move { STACK_FRAMES, UNSTACK_FRAMES, REPEAT_PIXELS, RESHAPE, TRANSPOSE };

// From images of h x w pixels, each `pitch` apart, to images of p x q. Windows of `size` frames make `stacks` of them.
struct Rearrangement {
  int move, h, w, pitch, p, q;
  int run;  // so many channels of the result lie side by side in the source too
  int frames, stacks, size, stride, padding;

  // Calls take(offset) for each value of the source that adds to that one of the result.
  template <class Take> void sources(u32 pixel, u32 channel, Take take) const {
    const u32 image = pixel / (p * q), place = pixel % (p * q);
    const auto at = [&](u32 image, u32 place, u32 channel) { take((i64(image) * h * w + place) * pitch + channel); };
    if (move == STACK_FRAMES) {
      const int frame = int(image % stacks * stride + channel / run) - padding;
      if (u32(frame) < u32(frames)) at(image / stacks * frames + frame, place, channel % run);
    } else if (move == UNSTACK_FRAMES) {
      const int frame = image % frames + padding, last = smaller(frame / stride, stacks - 1);
      for (int stack = frame < size ? 0 : (frame - size) / stride + 1; stack <= last; ++stack)
        at(image / frames * stacks + stack, place, (frame - stack * stride) * run + channel);
    } else if (move == REPEAT_PIXELS) {
      at(image, place / q / size * w + place % q / size, channel);
    } else if (move == TRANSPOSE) {
      at(channel, 0, image);
    } else {
      const u32 unit = channel * (p * q) + place;
      at(image, unit % (h * w), unit / (h * w));
    }
  }
};
