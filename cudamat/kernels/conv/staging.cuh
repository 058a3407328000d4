// Passes tiles, rounded to 16 bits, through shared memory from the GROUPS consumer warpgroups to EPILOGUE_WARPS warps,
// which run the epilogue. An epilogue thread always has the same eight columns, so its warp reads and writes whole
// cache lines and it needs few channel sums.
#pragma once
#include "common/hopper.cuh"
#include "conv/implicit_gemm.cuh"
#include "norm/channel_sums.cuh"

// Each warpgroup's rows have a pair of barriers of their own, so that it can stage them while the other's are written.
enum Barrier { STAGED = 1, DRAINED = 3, SUMS_SHARED = 5 };
constexpr int STAGING_THREADS = 128 + 32 * EPILOGUE_WARPS, GROUP_ROWS = BM / GROUPS;
// Where the depth is small, one batch's loads are too few to hide memory's latency. Fetching further ahead is slower.
constexpr bool PREFETCHES = TAPS * C + SHORTCUT_C <= 256 && !SCATTER && !PATCHED_WIDTH;
constexpr int PREFETCHED_GROUPS = 2;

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

// An epilogue thread's part of a tile: a warpgroup's rows from `first` on, DOWN apart, with their operands.
template <int V, int DOWN, int COUNT> struct Batch {
  static constexpr bool FITS = GROUP_ROWS % (DOWN * COUNT) == 0;
  int top, column, first;
  bool exists;
  Epilogue::Operands<V> operands[COUNT] = {};
  Vector<Out, V> paired[COUNT] = {};

  int row(int i) const { return first + i * DOWN; }
  OutputPosition position(int i) const { return output_position(top + row(i), column); }
  bool has(int i) const { return exists && (FITS || row(i) < GROUP_ROWS) && (ROWS % BM == 0 || top + row(i) < ROWS); }

  void fetch(const Epilogue& epilogue, const ChannelSums& sums) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (const OutputPosition at = position(i); has(i))
        operands[i] = epilogue.fetch<V>(at.pixel, at.channel), paired[i] = sums.fetch<V>(at.pixel, at.channel);
  }

  Epilogue::Coefficients<V> uniform(const Epilogue& epilogue) const {
    return epilogue.uniform<V>(exists ? position(0).channel : 0);
  }
};

// Brings the operands of a warpgroup's rows into the L2 cache. The tiles of a row each take a part.
template <class BlockTile>
inline void prefetch_operands(int number, int group, const Epilogue& epilogue, const ChannelSums& sums) {
  constexpr int PART = ceil_div(GROUP_ROWS * (COLUMNS / 8), BlockTile::ACROSS) * 8;
  const i64 first = i64(BlockTile(number).row + group * GROUP_ROWS) * COLUMNS + i64(number % BlockTile::ACROSS) * PART;
  const int count = smaller<i64>(PART, i64(ROWS) * COLUMNS - first);
  if (number >= BlockTile::COUNT || count <= 0) return;
  const auto prefetch = [&](const Out* operand) { prefetch_to_l2(operand + first, count * sizeof(Out)); };
  if constexpr (ADDEND == Epilogue::PER_ELEMENT) prefetch(epilogue.addend);
  if constexpr (HAS_RESIDUAL) prefetch(epilogue.residual);
  if constexpr (Epilogue::READS_SAVED) prefetch(epilogue.saved);
  if constexpr (SUMMED == WITH_PAIRED) prefetch(sums.paired);
}

// Runs the epilogue on each of this block's tiles. To take channel sums or keep its filters, a block must keep the same
// columns, so the grid size is a multiple of the tiles per row. `scratch` is shared memory that is free once the last
// tile is staged.
template <class BlockTile, int V = 8>
inline void write_staged_tiles(const StagedTile& staged, float* scratch, const Epilogue& epilogue,
                               const ChannelSums& sums) {
  constexpr int EPILOGUE_THREADS = 32 * larger(EPILOGUE_WARPS, 1), ACROSS = TILE_WIDTH / V,
                DOWN = EPILOGUE_THREADS / ACROSS;
  constexpr int FETCHED = Epilogue::FETCHED + (SUMMED == WITH_PAIRED) + 2 * Epilogue::HAS_VARYING_COEFFICIENTS;
  constexpr int ROUNDS = ceil_div(GROUP_ROWS, DOWN), BATCHES = ceil_div(ROUNDS, FETCHED > 2 ? 2 : FETCHED ? 4 : 5);
  constexpr int COUNT = ceil_div(ROUNDS, BATCHES);
  static_assert(sizeof(Out) * V == 16);
  const int thread = threadIdx.x - 128 * GROUPS, own_column = thread % ACROSS * V;
  const bool is_spare = EPILOGUE_THREADS % ACROSS && thread >= DOWN * ACROSS;
  using Own = Batch<V, DOWN, COUNT>;
  const auto batch_at = [&](int number, int index) {
    const BlockTile tile(number);
    Own batch{tile.row + index / BATCHES * GROUP_ROWS, tile.column + own_column,
              index % BATCHES * COUNT * DOWN + thread / ACROSS};
    batch.exists = !is_spare && number < BlockTile::COUNT && (COLUMNS % TILE_WIDTH == 0 || batch.column < COLUMNS);
    batch.fetch(epilogue, sums);
    return batch;
  };
  float own_sums[2 * V] = {};
  Own batch = batch_at(blockIdx.x, 0);
  auto uniform = batch.uniform(epilogue);
#pragma unroll 1
  for (int number = blockIdx.x, index = 0; number < BlockTile::COUNT;) {
    const int group = index / BATCHES;
    const bool is_first = index % BATCHES == 0, is_last = (index + 1) % BATCHES == 0;
    const bool has_next_tile = number + gridDim.x < BlockTile::COUNT;
    if (const int ahead = group + PREFETCHED_GROUPS; PREFETCHES && is_first && thread == 0)
      prefetch_operands<BlockTile>(number + ahead / GROUPS * gridDim.x, ahead % GROUPS, epilogue, sums);
    if (++index == GROUPS * BATCHES) number += gridDim.x, index = 0;
    // The next batch's operands arrive while this one is written.
    const Own next = batch_at(number, index);
    const auto next_uniform = SUMMED != NOTHING || KEEPS_FILTERS ? uniform : next.uniform(epilogue);
    if (is_first) named_barrier_sync<STAGING_THREADS>(STAGED + group);
    Vector<In, V> results[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      results[i] = load<V>(&staged.rows[group * GROUP_ROWS + smaller(batch.row(i), GROUP_ROWS - 1)][own_column]);
    if (is_last && has_next_tile) named_barrier_arrive<STAGING_THREADS>(DRAINED + group);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      float values[V];
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = results[i][j];
      const OutputPosition at = batch.position(i);
      const auto written = epilogue.write(at.pixel, at.channel, values, batch.operands[i], uniform, batch.has(i));
      ChannelSums::add(own_sums, written, batch.operands[i], batch.paired[i]);
    }
    batch = next, uniform = next_uniform;
  }
  if constexpr (SUMMED != NOTHING) {
    store(scratch + 2 * V * thread, own_sums);
    named_barrier_sync<EPILOGUE_THREADS>(SUMS_SHARED);
    write_partial_sums<DOWN, TILE_WIDTH, OUT_PITCH>(sums.partials, blockIdx.x / BlockTile::ACROSS,
                                                    blockIdx.x % BlockTile::ACROSS * TILE_WIDTH, scratch, thread,
                                                    EPILOGUE_THREADS);
  }
}
