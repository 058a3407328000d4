// Passes tiles, rounded to 16 bits, through shared memory from the GROUPS consumer warpgroups to EPILOGUE_WARPS warps,
// which run the epilogue. An epilogue thread always has the same eight columns, so its warp reads and writes whole
// cache lines and it needs few channel sums.
#pragma once
#include "common/hopper.cuh"
#include "conv/implicit_gemm.cuh"
#include "norm/channel_sums.cuh"

enum Barrier { STAGED = 1, DRAINED, SUMS_SHARED };
constexpr int STAGING_THREADS = 128 * GROUPS + 32 * EPILOGUE_WARPS;

struct StagedTile {
  alignas(16) In rows[BM][BN + 8];  // The padding avoids bank conflicts.

  // Stores a warp's 16 rows, given in the layout that fragments.cuh describes.
  void put(const float (&strip)[BN / 2], int first_row) {
    const u32 own = shared_address(&rows[first_row + threadIdx.x % 16][threadIdx.x / 16 % 2 * 8]);
#pragma unroll
    for (int column = 0; column < BN; column += 16) {
      const auto pair = [&](int i) {
        return narrow_pair<In>(strip[column / 2 + 2 * i], strip[column / 2 + 2 * i + 1]);
      };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :
                   : "r"(own + 2 * column), "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
                   : "memory");
    }
  }
};

// Runs the epilogue on each of this block's tiles. To take channel sums, a block must keep the same columns, so the
// grid size is a multiple of the tiles per row. `scratch` is shared memory that is free once the last tile is staged.
template <class BlockTile, int V = 8>
inline void write_staged_tiles(const StagedTile& staged, float* scratch, const Epilogue& epilogue,
                               const ChannelSums& sums) {
  constexpr int EPILOGUE_THREADS = 32 * larger(EPILOGUE_WARPS, 1), ACROSS = BN / V, DOWN = EPILOGUE_THREADS / ACROSS;
  constexpr int FETCHED = Epilogue::FETCHED + (SUMMED == WITH_PAIRED);
  constexpr int BATCH = smaller(BM / DOWN, FETCHED > 2 || SCATTER || DROP_THRESHOLD ? 4 : 8);
  static_assert(EPILOGUE_THREADS % ACROSS == 0 && sizeof(Out) * V == 16);
  const int thread = threadIdx.x - 128 * GROUPS, own_row = thread / ACROSS, own_column = thread % ACROSS * V;
  float own_sums[2 * V] = {};
  for (int number = blockIdx.x; number < BlockTile::COUNT; number += gridDim.x) {
    const BlockTile tile(number);
    const int column = tile.column + own_column;
#pragma unroll 1
    for (int first = 0; first < BM; first += BATCH * DOWN) {
      const auto row = [&](int i) { return first + own_row + i * DOWN; };
      const auto is_inside = [&](int i) {
        return (BM % (DOWN * BATCH) == 0 || row(i) < BM) && (ROWS % BM == 0 || tile.row + row(i) < ROWS) &&
               (COLUMNS % BN == 0 || column < COLUMNS);
      };
      Epilogue::Operands<V> operands[BATCH];
      Vector<Out, V> paired[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const OutputPosition at = output_position(tile.row + row(i), column);
        if (is_inside(i))
          operands[i] = epilogue.fetch<V>(at.pixel, at.channel), paired[i] = sums.fetch<V>(at.pixel, at.channel);
      }
      if (first == 0) named_barrier_sync<STAGED, STAGING_THREADS>();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (!is_inside(i)) continue;
        const auto result = load<V>(&staged.rows[row(i)][own_column]);
        float values[V];
#pragma unroll
        for (int j = 0; j < V; ++j) values[j] = result[j];
        const OutputPosition at = output_position(tile.row + row(i), column);
        ChannelSums::add(own_sums, epilogue.write(at.pixel, at.channel, values, operands[i]), operands[i], paired[i]);
      }
    }
    if (number + gridDim.x < BlockTile::COUNT) named_barrier_arrive<DRAINED, STAGING_THREADS>();
  }
  if constexpr (SUMMED != NOTHING) {
    store(scratch + 2 * V * thread, own_sums);
    named_barrier_sync<SUMS_SHARED, EPILOGUE_THREADS>();
    write_partial_sums<DOWN, BN, OUT_PITCH>(sums.partials, blockIdx.x / BlockTile::ACROSS,
                                            blockIdx.x % BlockTile::ACROSS * BN, scratch, thread, EPILOGUE_THREADS);
  }
}
