// Response and contrast norm of images in Toronto ConvNet's layout, [channel][y][x][sample].
//
//   D = min_div + add_scale * (the sum of m^2 over a window)        y = x * D^-power
//   dx = g * D^-power + m * (the sum of term = -2 * add_scale * power * g * y / D over the windows that hold it)
#pragma once
#include "common/portable.h"

// The passes. Those whose names start with ACROSS have windows along the channels, and need no other pass.
enum NormPass {
  ACROSS_FORWARD,   // out = y
  ACROSS_BACKWARD,  // out = dx
  FORWARD,          // denominators = D, unless that is null; out = y
  WINDOW_TERMS,     // out = term, from y in `x`; it has no window
  BACKWARD,         // out = dx, from the terms in `x`
  PASS_COUNT
};

// An input, which a kernel's TEXTURED variant reads through `texture`.
struct Source {
  const float* data;
  u64 texture;
};

// The data is [maps][height][width][run]. A window is size_y x size_x, and is clipped. Across channels, the channels
// are the x axis. No output may overlap an input, except that WINDOW_TERMS may overwrite y.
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

// Returns the window of position i of `length` or, with `backward`, the positions whose windows contain i.
inline WindowRange window_of(i64 i, i64 length, int size, bool blocked, bool backward) {
  const i64 first = blocked ? i / size * size : i - (backward ? (size - 1) / 2 : size / 2);
  return {larger(first, 0ll), smaller(first + size, length)};
}

inline float window_term(const LocalNorm& op, float g, float y, float denominator) {
  return -2 * op.add_scale * op.power * g * y / denominator;
}
