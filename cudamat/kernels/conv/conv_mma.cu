// Convolution on tensor cores: 16-bit floats, or float32 rounded to TF32.
// The block's warps form a grid WARPS_ACROSS wide.
#include "common/mma.cuh"
#include "conv/fragments.cuh"
#include "conv/pipeline.cuh"

constexpr int WARP_ROWS = BM / (THREADS / 32 / WARPS_ACROSS), WARP_COLUMNS = BN / WARPS_ACROSS;
constexpr int MMA_DEPTH = 32 / sizeof(In);

// Loads 16 rows of `a`, or 16 columns of `b`, by MMA_DEPTH.
template <bool IS_B, class Source>
inline void load_fragment(const Source& panel, int first, int depth, u32 (&fragment)[4]) {
  const int lane = threadIdx.x % 32;
  const auto part = [&](int number, int line, int position) {
    return panel.at(first + (IS_B ? number / 2 : number % 2) * 8 + line,
                    depth + (IS_B ? number % 2 : number / 2) * (MMA_DEPTH / 2) + position);
  };
  if constexpr (sizeof(In) == 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(fragment[i]) : "f"(widen(*part(i, lane / 4, lane % 4))));
  } else {
    const In* own = Source::TRANSPOSED ? part(lane / 8, 0, lane % 8) : part(lane / 8, lane % 8, 0);
    load_matrices<Source::TRANSPOSED>(shared_address(own), fragment);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 2) void conv_mma(const Operands operands, const Epilogue epilogue,
                                                                  const ChannelSums channel_sums) {
  grid_dependency_wait();
  const BlockTile tile(blockIdx.x);
  const int warp = threadIdx.x / 32, row = warp / WARPS_ACROSS * WARP_ROWS, column = warp % WARPS_ACROSS * WARP_COLUMNS;
  float sums[WARP_ROWS / 16][WARP_COLUMNS / 2] = {};
  for_each_stage(operands, tile, [&](const Stage& stage) {
#pragma unroll
    for (int depth = 0; depth < BK; depth += MMA_DEPTH) {
      u32 a[WARP_ROWS / 16][4];
#pragma unroll
      for (int i = 0; i < WARP_ROWS / 16; ++i) load_fragment<false>(stage.a, row + 16 * i, depth, a[i]);
#pragma unroll
      for (int j = 0; j < WARP_COLUMNS / 16; ++j) {
        u32 b[4];
        load_fragment<true>(stage.b, column + 16 * j, depth, b);
#pragma unroll
        for (int i = 0; i < WARP_ROWS / 16; ++i) multiply_fragments(sums[i] + 8 * j, a[i], b);
      }
    }
  });
  float own_sums[WARP_COLUMNS / SPAN][2 * OUT_VECTOR] = {};
#pragma unroll
  for (int i = 0; i < WARP_ROWS / 16; ++i)
    write_strip<WARP_COLUMNS>(
        epilogue, sums[i], tile.row + row + 16 * i, tile.split,
        [&](int offset) { return tile.column + column + offset; }, channel_sums, own_sums);
  if constexpr (SUMMED != NOTHING) {  // Each row of tiles writes a row of partial sums.
    __shared__ __align__(16) float scratch[BM / WARP_ROWS][BN][2];
    share_fragment_sums(own_sums, scratch[warp / WARPS_ACROSS][column + own_column()]);
    write_partial_sums<BM / WARP_ROWS, BN, OUT_PITCH>(channel_sums.partials, tile.row / BM, tile.column, scratch[0][0],
                                                      threadIdx.x, THREADS);
  }
}
