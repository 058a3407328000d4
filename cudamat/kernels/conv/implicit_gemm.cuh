// Convolution as an implicit GEMM with a ROWS x COLUMNS result: the im2col matrix is never stored. All tiers share this
// file.
//
// The im2col matrix has an R x S window of an IMAGES x H x W x C image (C is the pitch) for each point of a P x Q grid.
// The first window starts at (ORIGIN_Y, ORIGIN_X), windows are STRIDE_Y and STRIDE_X apart, and their taps are
// DILATION_Y and DILATION_X apart. Taps outside the image are zero.
//
//   MODE              GEMM                     the other operand
//   FORWARD           im2col(x) * filters^T    FILTERS x (R S C)
//   INPUT_GRADIENT    im2col(dy) * filters     FILTERS x FILTER_TAPS x COLUMNS, of which `filter_tap` picks R x S
//   WEIGHT_GRADIENT   dy^T * im2col(x)         (IMAGES P Q) x DY_PITCH
//
// If SHORTCUT_C is not 0, the forward pass adds a 1x1 convolution of a second image, with that pitch and a pixel for
// each point. Its channels extend the depth.
//
// A block computes BM x BN tiles. The depth is the GEMM's K dimension. With SPLITS > 1 (split-K), each split takes a
// range of the depth and writes its own ROWS rows.
#pragma once
#include "common/async_copy.cuh"
#include "conv/output_position.cuh"

enum Mode { FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT };  // Mirrors `Mode` in ops/conv_gemm.py.

constexpr int POINTS = IMAGES * P * Q, TAPS = R * S;
constexpr int DEPTH = MODE == WEIGHT_GRADIENT ? POINTS : TAPS * C;  // not counting the shortcut
// An operand is transposed if the depth is its slow axis in memory.
constexpr bool A_TRANSPOSED = MODE == WEIGHT_GRADIENT, B_TRANSPOSED = MODE != FORWARD;

struct Operands {
  const In *image, *other, *shortcut_image, *shortcut_filters, *gate;
};

struct Corner {
  int image, y, x;
};

inline Corner window_corner(u32 point) {
  return {int(point / (P * Q)), int(point / Q % P) * STRIDE_Y + ORIGIN_Y, int(point % Q) * STRIDE_X + ORIGIN_X};
}

inline Source im2col_element(u32 point, u32 index) {
  const Corner corner = window_corner(point);
  const int tap = index / C, dy = tap / S * DILATION_Y, dx = tap % S * DILATION_X;
  constexpr bool ROWS_INSIDE = ORIGIN_Y >= 0 && ORIGIN_Y + (P - 1) * STRIDE_Y + (R - 1) * DILATION_Y < H;
  constexpr bool COLUMNS_INSIDE = ORIGIN_X >= 0 && ORIGIN_X + (Q - 1) * STRIDE_X + (S - 1) * DILATION_X < W;
  const bool inside = (ROWS_INSIDE || u32(corner.y + dy) < H) & (COLUMNS_INSIDE || u32(corner.x + dx) < W);
  const u32 pixel = (u32(corner.image) * H + corner.y) * W + corner.x + (dy * W + dx);
  return {i64(pixel) * C + index % C, bool(inside & (point < POINTS) & (index < TAPS * C))};
}

inline int filter_tap(u32 tap) { return FIRST_TAP + int(tap / S) * TAP_STEP_Y + int(tap % S) * TAP_STEP_X; }

// Locates an element of the filters for the input gradient. `index` is the position along the depth.
inline Source flipped_filter_element(u32 index, u32 column) {
  const u32 filter = index % C;
  return {(i64(filter) * FILTER_TAPS + filter_tap(index / C)) * COLUMNS + column,
          bool((index < TAPS * C) & (filter < FILTERS) & (column < COLUMNS))};
}

// A tile's position, and its range [first, last) of the STEPS steps along the depth. No range is empty. Only the
// first WIDTH of its columns are used.
template <int TILE_COLUMNS, int STEPS, int WIDTH = BN> struct Tile {
  static constexpr int ACROSS = ceil_div(TILE_COLUMNS, WIDTH), PER_SPLIT = ceil_div(ROWS, BM) * ACROSS;
  static constexpr int COUNT = PER_SPLIT * SPLITS;
  static_assert(SPLITS <= STEPS);
  int row, column, split, first, last;

  explicit Tile(u32 number)
      : row(number % PER_SPLIT / ACROSS * BM),
        column(number % ACROSS * WIDTH),
        split(SPLITS > 1 ? number / PER_SPLIT : 0),
        first(i64(STEPS) * split / SPLITS),
        last(i64(STEPS) * (split + 1) / SPLITS) {}
};
