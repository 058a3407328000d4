// The weight gradient of group_tiles.cuh. A warp multiplies along its strip's columns, and keeps the gradients of its
// eight filters in registers. Each strip of each block writes a partial sum, as [tap][channel within its
// group][filter].
#include "conv/group_tiles.cuh"

constexpr int ROW_UNITS = S * UNITS, STEPS = ceil_div(ROW_UNITS, 2);
static_assert(SPREAD_Y == 1 && SPREAD_X == 1);

struct Stage {
  Halo halo;
  alignas(16) In dy[TILE_HEIGHT][16 * STRIPS][SLOT];  // Spare columns hold zeros.

  void fill(const In* images, const In* gradients, const Tile& tile) {
    halo.fill(images, tile);
    if (const Piece piece; piece.down < 16 * STRIPS) {
      const int x = piece.down < STRIP_COLUMNS ? tile.left + piece.down % TILE_WIDTH : Q;
      copy_column<TILE_HEIGHT, P, Q>(&dy[0][piece.down][piece.within], 16 * STRIPS * SLOT, gradients,
                                     tile.image + piece.down / TILE_WIDTH, tile.top, x, piece);
    }
  }
};
static_assert(2 * sizeof(Stage) == SHARED_BYTES);

constexpr int offset_of(int index) {
  index = smaller(index, ROW_UNITS - 1);
  return Halo::offset(Columns::position(0, index / UNITS), index % UNITS);
}

inline void multiply(const Stage& stage, const Lane& lane, float (&sums)[R][STEPS][4]) {
  const u32 first = stage.halo.address(lane, lane.number / 16 * 8 + lane.number % 8);
  u32 gradients[ceil_div(TILE_HEIGHT, 2)][4];  // Each holds two rows.
#pragma unroll
  for (int row = 0; row < Rows::HALO; ++row) {
    if (const int y = output_row(row, 0); y >= 0 && y % 2 == 0) {
      const int own = smaller<int>(y + lane.number / 16, TILE_HEIGHT - 1);
      load_matrices<true>(shared_address(&stage.dy[own][16 * lane.strip + lane.number % 16][lane.within]),
                          gradients[y / 2]);
    }
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      u32 inputs[4];
      const u32 own = first + (lane.number / 8 % 2 ? offset_of(2 * step + 1) : offset_of(2 * step));
      load_matrices<true>(own + 2 * row * Halo::ROW_LENGTH, inputs);
#pragma unroll
      for (int r = 0; r < R; ++r)
        if (const int y = output_row(row, r); y >= 0)
          mma(sums[r][step], inputs, gradients[y / 2][y % 2 * 2], gradients[y / 2][y % 2 * 2 + 1]);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void conv_groups_mma_weights(const In* images,
                                                                                               const float* table,
                                                                                               const In* dy,
                                                                                               float* partials) {
  extern __shared__ Stage stages[];
  const Lane lane;
  float sums[R][STEPS][4] = {};
  grid_dependency_wait();
  stages[0].fill(images, dy, Tile(blockIdx.y));
#pragma unroll 1
  for (int number = blockIdx.y, stage = 0; number < TILES; number += gridDim.y, stage ^= 1) {
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();  // This stage is visible to all threads, and all have finished with the other.
    if (number + gridDim.y < TILES) stages[stage ^ 1].fill(images, dy, Tile(number + gridDim.y));
    stages[stage].halo.apply_prologue(table, Tile(number));
    if (lane.exists()) multiply(stages[stage], lane, sums);
  }
  if (!lane.exists()) return;
  float* own = partials + i64(blockIdx.y * STRIPS + lane.strip) * (R * S * GROUP * PITCH);
#pragma unroll
  for (int r = 0; r < R; ++r)
#pragma unroll
    for (int index = 0; index < ROW_UNITS; ++index)
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const u32 input = lane.first_input_channel() + index % UNITS * 8 + lane.number / 4;
        const u32 filter = lane.channel + lane.number % 4 * 2 + i;
        if (GROUP % 8 == 0 || input / GROUP == filter / GROUP)
          own[((r * S + index / UNITS) * GROUP + input % GROUP) * PITCH + filter] =
              sums[r][index / 2][index % 2 * 2 + i];
      }
}
