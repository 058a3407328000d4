// Warp-specialized convolution on Hopper, in 16-bit floats. One producer thread fills a ring of STAGES stages by TMA,
// while GROUPS consumer warpgroups multiply. Blocks are persistent, so the next tile's operands arrive during the
// epilogue. If EPILOGUE_WARPS is not 0, that many extra warps run the epilogue, so the next tile's matmuls do not wait
// for it either.
#include "conv/fragments.cuh"
#include "conv/staging.cuh"
#include "conv/tma_pipeline.cuh"

constexpr int STRIPS = BM / 64 / GROUPS;
static_assert(RING_BYTES + (EPILOGUE_WARPS ? sizeof(StagedTile) : 0) == SHARED_BYTES);
static_assert(MODE != WEIGHT_GRADIENT || BN % LINE == 0);
static_assert(!KEEPS_FILTERS || (MODE != WEIGHT_GRADIENT && SPLITS == 1));

using BlockTile = Choice<MODE == WEIGHT_GRADIENT, Tile<TAPS * CHANNEL_BLOCKS * LINE, ceil_div(POINTS, LINE)>,
                         Tile<COLUMNS, STEPS, TILE_WIDTH>>::Type;

// Loads one of the FILTER_BLOCKS, for the columns from `first` on.
inline void load_filters(const Ring& ring, const Maps& maps, int first, u32 block) {
  if constexpr (MODE == FORWARD) return maps.load_filters(ring.b(block), ring.full(), first, block);
  const u32 tap = block / CHANNEL_BLOCKS, channel = block % CHANNEL_BLOCKS * LINE;
  for (int box = 0; box < ceil_div(BN, LINE); ++box)
    tma_load(ring.b(block) + box * BOX_BYTES, maps.other, ring.full(), first + box * LINE, filter_tap(tap), channel);
}

inline void load_stage(const Ring& ring, const Maps& maps, const BlockTile& tile, u32 step, bool has_filters) {
  const int blocks = has_filters || Patch::IS_NARROW ? 0 : PATCHES ? TAPS : 1;
  mbarrier_arrive_expect_tx(ring.full(), (PATCHES ? BM / 64 * Patch::BYTES : A_BYTES) + blocks * B_BYTES);
  if constexpr (MODE == WEIGHT_GRADIENT) {
    for (int box = 0; box < BM / LINE; ++box)
      tma_load(ring.a() + box * BOX_BYTES, maps.other, ring.full(), tile.row + box * LINE, step * LINE);
    for (int box = 0; box < BN / LINE; ++box)
      load_im2col(ring.b(step) + box * BOX_BYTES, maps.image, ring.full(), step * LINE,
                  smaller(tile.column / LINE + box, TAPS * CHANNEL_BLOCKS - 1));
    return;
  }
  if constexpr (PATCHES) {
    for (int strip = 0; strip < BM / 64; ++strip)
      Patch::load(ring.a() + strip * STRIP_BYTES, maps.image, ring.full(), tile.row + 64 * strip, step * LINE);
  } else {
    maps.load_rows(ring.a(), ring.full(), tile.row, step);
  }
  for (int tap = 0; tap < blocks; ++tap) load_filters(ring, maps, tile.column, step + tap * CHANNEL_BLOCKS);
}

inline void produce(Ring ring, const Maps& maps) {
  for (int number = blockIdx.x; number < BlockTile::COUNT; number += gridDim.x) {
    const BlockTile tile(number);
#pragma unroll 1
    for (int step = tile.first; step < tile.last; ++step, ring.advance()) {
      mbarrier_wait(ring.empty(), ring.phase ^ 1);
      load_stage(ring, maps, tile, step, KEEPS_FILTERS && number != blockIdx.x);
    }
  }
}

// Maps a tile column to a GEMM column. A weight gradient's tiles count whole channel blocks, whose padding has none.
inline int gemm_column(u32 column) {
  if constexpr (MODE != WEIGHT_GRADIENT || C % LINE == 0) return column;
  const u32 tap = column / (CHANNEL_BLOCKS * LINE), channel = column % (CHANNEL_BLOCKS * LINE);
  return channel < C ? tap * C + channel : COLUMNS;
}

inline void consume(Ring ring, StagedTile& staged, const In* gate, const Epilogue& epilogue) {
  // The shuffle tells the compiler that a warp's descriptors are uniform.
  const int group = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0), first_strip = group * STRIPS;
  float sums[STRIPS][BN / 2];
  for (int number = blockIdx.x; number < BlockTile::COUNT; number += gridDim.x) {
    const BlockTile tile(number);
    multiply_steps(ring, sums, first_strip, tile, gate);
    if (EPILOGUE_WARPS && number != blockIdx.x) named_barrier_sync<STAGING_THREADS>(DRAINED + group);
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      const int row = (first_strip + strip) * 64 + threadIdx.x / 32 % 4 * 16;
      fence_accumulators(sums[strip]);
      if constexpr (EPILOGUE_WARPS > 0) staged.put(sums[strip], row);
      else
        write_strip<BN>(epilogue, sums[strip], tile.row + row, tile.split,
                        [&](int offset) { return gemm_column(tile.column + offset); });
    }
    if constexpr (EPILOGUE_WARPS > 0) named_barrier_arrive<STAGING_THREADS>(STAGED + group);
  }
}

// If the producer has a whole warpgroup, the block's registers are reallocated according to each role's needs.
constexpr int PRODUCER_THREAD = 128 * GROUPS + 32 * EPILOGUE_WARPS;
constexpr bool REALLOCATES_REGISTERS = THREADS == PRODUCER_THREAD + 128;
constexpr int INITIAL_REGISTERS = 65536 / THREADS / 8 * 8, PRODUCER_REGISTERS = THREADS > 512 ? 32 : 40;
constexpr int CONSUMER_REGISTERS = !EPILOGUE_WARPS ? 232 : THREADS > 512 ? 96 : 168;
constexpr int SPARE_REGISTERS = THREADS / 128 * INITIAL_REGISTERS - PRODUCER_REGISTERS - GROUPS * CONSUMER_REGISTERS;
constexpr int EPILOGUE_REGISTERS = smaller(SPARE_REGISTERS / larger(EPILOGUE_WARPS / 4, 1) / 8 * 8, 232);
static_assert(!REALLOCATES_REGISTERS || (EPILOGUE_REGISTERS >= 0 && RESIDENT_BLOCKS == 1 && EPILOGUE_WARPS % 4 == 0));

template <int REGISTERS> inline void reallocate_registers() {
  if constexpr (REALLOCATES_REGISTERS) set_max_registers<INITIAL_REGISTERS, REGISTERS>();
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void conv_wgmma(const __grid_constant__ Maps maps,
                                                                                  const In* gate,
                                                                                  const In* narrow_filters,
                                                                                  const Epilogue epilogue,
                                                                                  const ChannelSums sums) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared)};
  if (threadIdx.x < STAGES) {
    const Ring own{ring.base, threadIdx.x};
    mbarrier_init(own.full(), 1), mbarrier_init(own.empty(), GROUPS);
    fence_proxy_async();
  }
  if (threadIdx.x == PRODUCER_THREAD) maps.prefetch();
  __syncthreads();
  grid_dependency_wait();
  if constexpr (Patch::IS_NARROW) Patch::fill_filters(ring.b(0), narrow_filters, BlockTile(blockIdx.x).column);
  StagedTile& staged = *reinterpret_cast<StagedTile*>(shared + RING_BYTES);
  if (threadIdx.x < 128 * GROUPS) {
    reallocate_registers<CONSUMER_REGISTERS>();
    consume(ring, staged, gate, epilogue);
  } else if (threadIdx.x >= PRODUCER_THREAD) {
    reallocate_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == PRODUCER_THREAD) produce(ring, maps);
  } else if constexpr (EPILOGUE_WARPS > 0) {
    reallocate_registers<EPILOGUE_REGISTERS>();
    write_staged_tiles<BlockTile>(staged, reinterpret_cast<float*>(shared), epilogue, sums);
  }
}
