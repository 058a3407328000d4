// Pooling an IMAGES x H x W image to P x Q, by R x S windows that are cut to the image.
// Constants: those, STRIDE_Y, STRIDE_X, PAD_Y, PAD_X, In, V, KIND, Winner and POSITIVE_ONLY.
#pragma once
#include "epilogue.cuh"

enum Kind { AVERAGE, EVERY_MAXIMUM, FIRST_MAXIMUM };  // who gets the gradient; as in ops/pool.py

// The tap (y * S + x) of each of V channels' first maximum.
struct alignas(V * sizeof(Winner) < 16 ? V * sizeof(Winner) : 16) Winners { Winner tap[V]; };
constexpr Winner NO_WINNER = Winner(-1);
constexpr int UNROLLED = R * S <= 25 ? 25 : 1;

inline float window_area(int p, int q) {
  const int top = p * STRIDE_Y - PAD_Y, left = q * STRIDE_X - PAD_X;
  return (smaller(top + R, H) - larger(top, 0)) * (smaller(left + S, W) - larger(left, 0));
}
