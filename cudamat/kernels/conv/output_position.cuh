// Maps an element of a ROWS x COLUMNS GEMM result to its pixel and channel in the output image.
//
// A row covers COLUMNS / OUT_PITCH pixels, which is more than one if a whole filter or image was flattened into it.
// With SCATTER, the rows form a GRID_HEIGHT x GRID_WIDTH grid that takes every OUT_STEP-th pixel of the image.
#pragma once
#include "common/epilogue.cuh"

struct OutputPosition {
  int pixel, channel;
};

inline OutputPosition output_position(u32 row, u32 column) {
  if constexpr (SCATTER) {
    const u32 image = row / (GRID_HEIGHT * GRID_WIDTH), y = row / GRID_WIDTH % GRID_HEIGHT, x = row % GRID_WIDTH;
    row = (image * OUT_HEIGHT + OUT_TOP + y * OUT_STEP_Y) * OUT_WIDTH + OUT_LEFT + x * OUT_STEP_X;
  }
  if constexpr (COLUMNS == OUT_PITCH) return {int(row), int(column)};
  return {int(row * (COLUMNS / OUT_PITCH) + column / OUT_PITCH), int(column % OUT_PITCH)};
}
