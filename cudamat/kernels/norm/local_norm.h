// Response and contrast norm of images in the original's layout, [channel][y][x][case].
//
//   D = min_div + add_scale * (the sum of m^2 over a window)        y = x * D^-power
//   dx = g * D^-power + m * (the sum of share = -2 * add_scale * power * g * y / D over the windows that hold it)
#pragma once
#include "common/portable.h"

// What a pass does. Those that start with ACROSS do the whole job, with windows along the channels.
enum NormPass {
  ACROSS_FORWARD,   // out = y
  ACROSS_BACKWARD,  // out = dx
  FORWARD,          // denominators = D, unless that is null; out = y
  SHARES,           // out = share, from y in `x`. It has no window
  BACKWARD,         // out = dx, from the shares in `x`
  PASS_COUNT
};

// An input. A kernel's TEXTURED variant reads it through `texture`.
struct Source {
  const float* data;
  u64 texture;
};

// The data is [maps][height][width][run]. A window is size_y x size_x, and is clipped. Across channels, those are x.
// No output overlaps an input, but SHARES may write over y.
struct LocalNorm {
  Source x, m, g, known_denominators;
  float *out, *denominators;
  i64 maps, height, width, run;
  int size_y, size_x, blocked, kind;
  float add_scale, power, min_div;
};

struct WindowRange {
  i64 first, last;
};

// The window of position i of `length`, or with `backward` the positions whose windows hold i.
inline WindowRange window_of(i64 i, i64 length, int size, bool blocked, bool backward) {
  const i64 first = blocked ? i / size * size : i - (backward ? (size - 1) / 2 : size / 2);
  return {larger(first, 0ll), smaller(first + size, length)};
}

inline float window_term(const LocalNorm& op, float g, float y, float denominator) {
  return -2 * op.add_scale * op.power * g * y / denominator;
}
