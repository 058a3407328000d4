// Finds the sources of each value of a rearranged image. The moves are described in ops/rearrange.py.
#pragma once
#include "common/portable.h"

enum Move { STACK_FRAMES, UNSTACK_FRAMES, REPEAT_PIXELS, RESHAPE, TRANSPOSE, GATHER };

// The source's images have h x w pixels, which lie `pitch` apart, and the result's have p x q.
// A window of `size` frames slides over a sample's `frames`, and has `stacks` positions.
struct Rearrangement {
  int move, h, w, pitch, p, q;
  int run;     // The result's channels come in runs of this length, which are contiguous in the source too.
  int is_sum;  // Whether a value of the result may have several sources, which are added up.
  int frames, stacks, size, stride, padding;

  // Calls take(offset) for each source of one value of the result. Only GATHER reads `table`.
  template <class Take> void sources(const int* table, u32 pixel, u32 channel, Take take) const {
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
    } else if (move == RESHAPE) {
      const u32 element = channel * (p * q) + place;
      at(image, element % (h * w), element / (h * w));
    } else {
      // The table has an entry for each row, then each column, then each channel of the result. A source's offset in
      // its image is the sum of one offset from each of the three.
      const u32 y = place / q, x = p + place % q, c = p + q + channel;
      if (is_sum) {
        // An entry and its successor bound a list of offsets, further on in the table.
        for (int i = table[y]; i < table[y + 1]; ++i)
          for (int j = table[x]; j < table[x + 1]; ++j)
            for (int k = table[c]; k < table[c + 1]; ++k) at(image, 0, table[i] + table[j] + table[k]);
      } else if ((table[y] | table[x] | table[c]) >= 0) {
        // An entry is the offset itself, or negative if there is no source.
        at(image, 0, table[y] + table[x] + table[c]);
      }
    }
  }
};
