// Copies or transposes a block of a matrix, with 256 threads per thread block. Constant: WAY.
#include "matrix/blocks.h"

enum Way { FLAT, TILED, SKEWED };

constexpr int SIDE = 64, STEP = 256 / SIDE, SECTOR = 8, HALO = WAY == SKEWED ? SECTOR : 0;

// Transposes a tile through shared memory, so that reads and writes are both coalesced. Writing part of a sector is
// slow, so if the result's columns are not sector-aligned, a SKEWED tile shifts each column back to a sector boundary.
inline void transpose_tile(const Block& op) {
  __shared__ float tile[HALO + SIDE][SIDE + 1];
  const u32 down = ceil_div(op.rows, i64(SIDE));
  const i64 top = i64(blockIdx.x % down) * SIDE, left = i64(blockIdx.x / down) * SIDE;
  const int height = smaller<i64>(op.rows - top, SIDE), width = smaller<i64>(op.columns - left, SIDE);
  const int lane = threadIdx.x % SIDE, first = threadIdx.x / SIDE, lowest = left ? -HALO : 0;
  const float* source = op.source + (left + first) * op.source_pitch + top + lane;
  float held[(HALO + SIDE) / STEP];
#pragma unroll
  for (int i = -HALO; i < SIDE; i += STEP)
    held[(HALO + i) / STEP] = lane < height && i >= lowest && first + i < width ? source[i * op.source_pitch] : 0;
#pragma unroll
  for (int i = 0; i < HALO + SIDE; i += STEP) tile[first + i][lane] = held[i / STEP];
  __syncthreads();
  float* to = op.to + (top + first) * op.to_pitch + left;
#pragma unroll
  for (int i = 0; i < SIDE; i += STEP, to += STEP * op.to_pitch) {
    const int at = lane - (WAY == SKEWED ? int(u64(to) / sizeof(float) % SECTOR) : 0);
    if (first + i < height && at >= lowest && at < width) to[at] = tile[HALO + at][first + i];
  }
}

// A thread block copies 1024 elements in the order in which they are written, and a thread takes every 256th.
inline void copy_elements(const Block& op) {
  const i64 size = op.rows * op.columns, height = op.transpose ? op.columns : op.rows;
  float held[4];
  i64 places[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const i64 at = smaller(i64(blockIdx.x) * 1024 + i * 256 + threadIdx.x, size - 1);
    const i64 column = size >> 32 ? at / height : u32(at) / u32(height), row = at - column * height;
    held[i] = op.source[op.transpose ? row * op.source_pitch + column : column * op.source_pitch + row];
    places[i] = column * op.to_pitch + row;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (i64(blockIdx.x) * 1024 + i * 256 + threadIdx.x < size) op.to[places[i]] = held[i];
}

extern "C" __global__ __launch_bounds__(256) void copy_block(const Block op) {
  if constexpr (WAY == FLAT) copy_elements(op);
  else transpose_tile(op);
}
