// Pooling an IMAGES x H x W image to P x Q, by R x S windows that are cut to the image.
// Constants: those, STRIDE_Y, STRIDE_X, PAD_Y, PAD_X, PAD_BOTTOM, PAD_RIGHT, In, V, KIND, Winner and POSITIVE_ONLY.
#pragma once
#include "epilogue.cuh"
#include "pool_window.h"

// The tap (y * S + x) of each of V channels' first maximum.
struct alignas(V * sizeof(Winner) < 16 ? V * sizeof(Winner) : 16) Winners { Winner tap[V]; };
constexpr Winner NO_WINNER = Winner(-1);
constexpr int UNROLLED = R * S <= 25 ? 25 : 16;

inline float window_area(int p, int q) {
  return counted_taps(KIND, p * STRIDE_Y - PAD_Y, R, H, PAD_BOTTOM) *
         counted_taps(KIND, q * STRIDE_X - PAD_X, S, W, PAD_RIGHT);
}
