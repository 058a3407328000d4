// Windows on images in Toronto ConvNet's layout, [time][channel][y][x][sample]. Mirrors images/geometry.py.
#pragma once
#include "routines/routine.h"

namespace routines {

struct Range {
  int first, last;
};

// Window i of `count` starts at pixel i * stride - padding of `size`. All values fit in 32 bits, which divide faster.
struct Axis {
  i64 size, count, kernel, stride, padding;

  int start(int window) const { return window * int(stride) - int(padding); }

  Range pixels_of(int window) const {
    const int first = larger(start(window), 0);
    return {first, larger(first, smaller(start(window) + int(kernel), int(size)))};
  }

  Range windows_over(int pixel) const {
    const int reach = pixel + int(padding), beyond = reach - int(kernel);
    return {beyond < 0 ? 0 : beyond / int(stride) + 1, reach < 0 ? 0 : smaller(reach / int(stride) + 1, int(count))};
  }
};

struct Place {
  int x, y, channel, t;
};

inline Place place_of(i64 index, u32 width, u32 height, u32 channels) {
  const u32 line = u32(index) / width, map = line / height;
  return {int(u32(index) - line * width), int(line - map * height), int(map % channels), int(map / channels)};
}

struct Geometry {
  i64 samples, channels;
  Axis x, y, t;

  // These return the index of the first sample of an input pixel, or of a window with one output per channel.
  i64 pixel(Place at) const { return samples * (at.x + x.size * (at.y + y.size * (at.channel + channels * at.t))); }
  i64 window(Place at) const { return samples * (at.x + x.count * (at.y + y.count * (at.channel + channels * at.t))); }
};

template <class Visit> inline void for_each_place(Range across, Range down, int channel, Range frames, Visit visit) {
  for (int t = frames.first; t < frames.last; ++t)
    for (int y = down.first; y < down.last; ++y)
      for (int x = across.first; x < across.last; ++x) visit(Place{x, y, channel, t});
}

}  // namespace routines
