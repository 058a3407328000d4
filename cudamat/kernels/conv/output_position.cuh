// Maps an element of a ROWS x COLUMNS GEMM result to its pixel and channel in the output image.
//
// A row covers COLUMNS / OUT_PITCH pixels, which is more than one if a whole filter or image was flattened into it.
// With SCATTER, the rows form a GRID_HEIGHT x GRID_WIDTH grid that takes every OUT_STEP-th pixel of the image.
#pragma once
#include "common/epilogue.cuh"

struct OutputPosition {
  int pixel, channel;
};

// If PATCHED_WIDTH is not 0, the rows go through a grid of that width in 8 x 8 patches. Returns a row's usual number.
inline u32 raster_row(u32 row) {
  constexpr u32 ACROSS = larger(PATCHED_WIDTH / 8, 1);
  return PATCHED_WIDTH ? (row / 64 / ACROSS * 8 + row / 8 % 8) * PATCHED_WIDTH + row / 64 % ACROSS * 8 + row % 8 : row;
}

inline OutputPosition output_position(u32 row, u32 column) {
  row = raster_row(row);
  if constexpr (SCATTER) {
    const u32 image = row / (GRID_HEIGHT * GRID_WIDTH), y = row / GRID_WIDTH % GRID_HEIGHT, x = row % GRID_WIDTH;
    row = (image * OUT_HEIGHT + OUT_TOP + y * OUT_STEP_Y) * OUT_WIDTH + OUT_LEFT + x * OUT_STEP_X;
  }
  if constexpr (COLUMNS == OUT_PITCH) return {int(row), int(column)};
  return {int(row * (COLUMNS / OUT_PITCH) + column / OUT_PITCH), int(column % OUT_PITCH)};
}
