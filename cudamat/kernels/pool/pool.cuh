// Pools an IMAGES x H x W image to P x Q, with R x S windows that are clipped to the image.
// Constants: those above, STRIDE_Y, STRIDE_X, PAD_Y, PAD_X, PAD_BOTTOM, PAD_RIGHT, In, V, KIND, ArgmaxIndex and
// POSITIVE_ONLY.
#pragma once
#include "common/epilogue.cuh"
#include "pool/pool_window.h"

// The tap (y * S + x) of the first maximum, for each of V channels.
struct alignas(V * sizeof(ArgmaxIndex) < 16 ? V * sizeof(ArgmaxIndex) : 16) Argmax {
  ArgmaxIndex tap[V];
};
constexpr ArgmaxIndex NO_ARGMAX = ArgmaxIndex(-1);
constexpr int UNROLL_FACTOR = R * S <= 25 ? 25 : 16;

// Calls `visit(tap, inside, vector)` for each tap of an output pixel's window. Outside the image, `vector` is
// arbitrary.
template <class Visit> inline void for_each_tap(const In* x, u32 pixel, int channel, Visit visit) {
  constexpr bool ROWS_INSIDE = PAD_Y == 0 && (P - 1) * STRIDE_Y + R <= H;
  constexpr bool COLUMNS_INSIDE = PAD_X == 0 && (Q - 1) * STRIDE_X + S <= W;
  const int image = pixel / (P * Q), p = pixel / Q % P, q = pixel % Q;
#pragma unroll UNROLL_FACTOR
  for (int tap = 0; tap < R * S; ++tap) {
    const int row = p * STRIDE_Y - PAD_Y + tap / S, column = q * STRIDE_X - PAD_X + tap % S;
    const bool inside = (ROWS_INSIDE || u32(row) < H) & (COLUMNS_INSIDE || u32(column) < W);
    // Loading from a valid address, instead of branching, lets all the window's loads be in flight together.
    visit(tap, inside, load<V>(x + i64(inside ? (image * H + row) * W + column : image * H * W) * OUT_PITCH + channel));
  }
}

inline float window_area(int p, int q) {
  return counted_taps(KIND, p * STRIDE_Y - PAD_Y, R, H, PAD_BOTTOM) *
         counted_taps(KIND, q * STRIDE_X - PAD_X, S, W, PAD_RIGHT);
}
