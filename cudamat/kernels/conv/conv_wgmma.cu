// Convolution on Hopper, in 16-bit floats. One thread feeds a ring of STAGES stages through the copy engine, while
// GROUPS warpgroups multiply. Blocks stay for many tiles, so the next tile's operands arrive during the epilogue.
// With WRITERS, so many more warps run the epilogue, and the next tile's products do not wait for it either.
#include "conv/fragments.cuh"
#include "conv/tma_pipeline.cuh"
#include "conv/staging.cuh"

constexpr int STRIPS = BM / 64 / GROUPS;
static_assert(RING_BYTES + (WRITERS ? sizeof(StagedTile) : 0) == SHARED_BYTES);
static_assert(MODE != WEIGHT_GRADIENT || BN % LINE == 0);

using BlockTile = Choice<MODE == WEIGHT_GRADIENT, Tile<TAPS * SLABS * LINE, ceil_div(POINTS, LINE)>,
                         Tile<COLUMNS, TAPS * SLABS>>::Type;

inline void copy_stage(const Ring& ring, const TensorMap& image, const TensorMap& other, const BlockTile& tile,
                       u32 step) {
  if constexpr (MODE == WEIGHT_GRADIENT) {
    for (int box = 0; box < BM / LINE; ++box)
      copy_box(ring.a() + box * BOX_BYTES, other, ring.full(), tile.row + box * LINE, step * LINE);
    for (int box = 0; box < BN / LINE; ++box)
      copy_patches(ring.b() + box * BOX_BYTES, image, ring.full(), step * LINE,
                   smaller(tile.column / LINE + box, TAPS * SLABS - 1));
    return;
  }
  copy_patches(ring.a(), image, ring.full(), tile.row, step);
  if constexpr (MODE == FORWARD) {
    copy_filters(ring.b(), other, ring.full(), tile.column, step);
  } else {
    const u32 tap = step / SLABS, channel = step % SLABS * LINE;
    for (int box = 0; box < ceil_div(BN, LINE); ++box)
      copy_box(ring.b() + box * BOX_BYTES, other, ring.full(), tile.column + box * LINE, filter_tap(tap), channel);
  }
}

inline void produce(Ring ring, const TensorMap& image, const TensorMap& other) {
  for (int number = blockIdx.x; number < BlockTile::COUNT; number += gridDim.x) {
    const BlockTile tile(number);
#pragma unroll 1
    for (int step = tile.first; step < tile.last; ++step, ring.advance()) {
      await(ring.empty(), ring.phase ^ 1);
      arrive_expecting(ring.full(), STAGE_BYTES);
      copy_stage(ring, image, other, tile, step);
    }
  }
}

// A weight gradient's tiles count columns in whole slabs; the product has none for a slab's padding.
inline int product_column(u32 column) {
  if constexpr (MODE != WEIGHT_GRADIENT || C % LINE == 0) return column;
  const u32 tap = column / (SLABS * LINE), channel = column % (SLABS * LINE);
  return channel < C ? tap * C + channel : COLUMNS;
}

inline void consume(Ring ring, StagedTile& staged, const Epilogue& epilogue) {
  const int first_strip = threadIdx.x / 128 * STRIPS;
  float sums[STRIPS][BN / 2];
  for (int number = blockIdx.x; number < BlockTile::COUNT; number += gridDim.x) {
    const BlockTile tile(number);
    multiply_steps(ring, sums, first_strip, tile.first, tile.last);
    if (WRITERS && number != blockIdx.x) meet<DRAINED, STAGING_THREADS>();
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      const int row = (first_strip + strip) * 64 + threadIdx.x / 32 % 4 * 16;
      pin(sums[strip]);
      if constexpr (WRITERS > 0) staged.put(sums[strip], row);
      else
        write_strip<BN>(epilogue, sums[strip], tile.row + row, tile.split,
                        [&](int offset) { return product_column(tile.column + offset); });
    }
    if constexpr (WRITERS > 0) pass<STAGED, STAGING_THREADS>();
  }
}

// Where the feeding thread has a whole warpgroup, the roles share out the block's registers by their needs.
constexpr int FEEDER = STAGING_THREADS;
constexpr bool TRADES_REGISTERS = THREADS == FEEDER + 128;
constexpr int EQUAL_SHARE = 65536 / THREADS / 8 * 8, FEEDING = THREADS > 512 ? 32 : 40;
constexpr int MULTIPLYING = !WRITERS ? 232 : THREADS > 512 ? 96 : 168;
constexpr int LEFT_OVER = THREADS / 128 * EQUAL_SHARE - FEEDING - GROUPS * MULTIPLYING;
constexpr int WRITING = smaller(LEFT_OVER / larger(WRITERS / 4, 1) / 8 * 8, 232);
static_assert(!TRADES_REGISTERS || (WRITING >= 0 && RESIDENT_BLOCKS == 1 && WRITERS % 4 == 0));

template <int REGISTERS> inline void take_role() {
  if constexpr (TRADES_REGISTERS) change_registers<EQUAL_SHARE, REGISTERS>();
}

extern "C" __global__ __launch_bounds__(THREADS,
                                        RESIDENT_BLOCKS) void conv_wgmma(const __grid_constant__ TensorMap image,
                                                                         const __grid_constant__ TensorMap other,
                                                                         const Epilogue epilogue,
                                                                         const ChannelSums sums) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared)};
  if (threadIdx.x < STAGES) {
    const Ring own{ring.base, threadIdx.x};
    init_barrier(own.full(), 1), init_barrier(own.empty(), GROUPS);
    publish_barriers();
  }
  if (threadIdx.x == FEEDER) prefetch(image), prefetch(other);
  __syncthreads();
  await_earlier_kernels();
  StagedTile& staged = *reinterpret_cast<StagedTile*>(shared + RING_BYTES);
  if (threadIdx.x < 128 * GROUPS) {
    take_role<MULTIPLYING>();
    consume(ring, staged, epilogue);
  } else if (threadIdx.x >= FEEDER) {
    take_role<FEEDING>();
    if (threadIdx.x == FEEDER) produce(ring, image, other);
  } else if constexpr (WRITERS > 0) {
    take_role<WRITING>();
    write_staged_tiles<BlockTile>(staged, reinterpret_cast<float*>(shared), epilogue, sums);
  }
}
