// A convolution as a ROWS x COLUMNS matrix product that never stores its patches. Shared by the three tiers.
//
// Patches are R x S windows of an IMAGES x H x W x C image (C is the pitch), one for each point of a P x Q grid.
// The first starts at (ORIGIN_Y, ORIGIN_X), the rest STRIDE_Y and STRIDE_X apart; outside the image they are zero.
// Their taps are DILATION_Y and DILATION_X apart.
//
//   MODE              product                        the other operand
//   FORWARD           patches * filters^T            FILTERS x (R S C)
//   INPUT_GRADIENT    patches of dy * filters        FILTERS x FILTER_TAPS x COLUMNS, of which `filter_tap` picks R x S
//   WEIGHT_GRADIENT   dy^T * patches                 (IMAGES P Q) x DY_PITCH
//
// A block multiplies BM x BN tiles. With SPLITS > 1 the depth is shared out, and each share writes ROWS rows of its
// own.
#pragma once
#include "common/async_copy.cuh"
#include "conv/output_position.cuh"

enum Mode { FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT };  // as in ops/conv_product.py

constexpr int POINTS = IMAGES * P * Q, TAPS = R * S;
// Whether an operand's depth is its slow axis in memory.
constexpr bool A_TRANSPOSED = MODE == WEIGHT_GRADIENT, B_TRANSPOSED = MODE != FORWARD;

struct Corner {
  int image, y, x;
};

inline Corner window_corner(u32 point) {
  return {int(point / (P * Q)), int(point / Q % P) * STRIDE_Y + ORIGIN_Y, int(point % Q) * STRIDE_X + ORIGIN_X};
}

inline int filter_tap(u32 tap) { return FIRST_TAP + int(tap / S) * TAP_STEP_Y + int(tap % S) * TAP_STEP_X; }

// Of an input gradient's other operand, at `index` through the depth.
inline Source flipped_filter_element(u32 index, u32 column) {
  const u32 filter = index % C;
  return {(i64(filter) * FILTER_TAPS + filter_tap(index / C)) * COLUMNS + column,
          bool((index < TAPS * C) & (filter < FILTERS) & (column < COLUMNS))};
}

// A tile's position, and its share [first, last) of STEPS steps through the depth. No share is empty.
template <int TILE_COLUMNS, int STEPS> struct Tile {
  static constexpr int ACROSS = ceil_div(TILE_COLUMNS, BN), PER_SPLIT = ceil_div(ROWS, BM) * ACROSS;
  static constexpr int COUNT = PER_SPLIT * SPLITS;
  static_assert(SPLITS <= STEPS);
  int row, column, split, first, last;

  explicit Tile(u32 number)
      : row(number % PER_SPLIT / ACROSS * BM),
        column(number % ACROSS * BN),
        split(SPLITS > 1 ? number / PER_SPLIT : 0),
        first(i64(STEPS) * split / SPLITS),
        last(i64(STEPS) * (split + 1) / SPLITS) {}
};
