// The ring of STAGES stages in shared memory through which `conv_bf16x6.cu` gets its operands.
//
// Loads and stores by threads slow the tensor cores far more than TMA does. So `a` comes by TMA if its layout allows
// (A_BY_TMA), and `b` does if `bf16x6_filters.cu` has split it (B_BY_TMA). Otherwise the producer warpgroup copies `a`,
// and splits `b` on the way.
#pragma once
#include "common/hopper.cuh"
#include "conv/bf16x6_parts.cuh"

using BlockTile = Tile<COLUMNS, STEPS>;

struct Stage {
  SplitB b;
  float a[BM][32];

  // TMA swizzles the 16-byte pieces of a line by the line's number.
  float* a_in_line(int line, int position) { return &a[line][position ^ line % 8 * 4]; }
  float* a_at(int row, int depth) {
    return A_TRANSPOSED ? a_in_line(row / 32 * 32 + depth, row % 32) : a_in_line(row, depth);
  }
};
static_assert(STAGES * (sizeof(Stage) + 16) == SHARED_BYTES);

// A position in the ring. The mbarrier `full` completes when a stage is filled, and `empty` completes when every
// consumer warp has finished with it.
struct Ring {
  Stage* stages;
  u32 number = 0, phase = 0;

  Stage& stage() const { return stages[number]; }
  u32 full() const { return shared_address(stages + STAGES) + 16 * number; }
  u32 empty() const { return full() + 8; }
  void advance() {
    if (++number == STAGES) number = 0, phase ^= 1;
  }
};

// These tensor maps count a float as two elements.
struct Maps {
  TensorMap a, shortcut_image;
};

constexpr int TMA_BYTES = A_BY_TMA * sizeof(Stage::a) + B_BY_TMA * sizeof(SplitB);
constexpr int FULL_ARRIVALS = (TMA_BYTES > 0) + (A_BY_TMA ? 0 : 128) + (B_BY_TMA ? 0 : 4);

inline void load_a_by_tma(const Ring& ring, const Maps& maps, int row, u32 step) {
  const u32 to = shared_address(ring.stage().a);
  if constexpr (MODE == WEIGHT_GRADIENT) {
    for (int line = 0; line < BM; line += 32)
      tma_load(to + line * LINE_BYTES, maps.a, ring.full(), 2 * (row + line), step * BK);
  } else if (SHORTCUT_C > 0 && step >= OWN_STEPS) {
    tma_load(to, maps.shortcut_image, ring.full(), (step - OWN_STEPS) * LINE, row);
  } else if constexpr (POINTWISE) {
    tma_load(to, maps.a, ring.full(), step * LINE, row);
  } else {
    const Corner corner = window_corner(row);
    const u32 tap = step / ceil_div(C, BK);
    tma_load_im2col(to, maps.a, ring.full(), step % ceil_div(C, BK) * LINE, corner.x, corner.y, corner.image,
                    tap % S * DILATION_X, tap / S * DILATION_Y);
  }
}

inline void copy_a(const Ring& ring, const Operands& operands, int row, int step) {
#pragma unroll
  for (int i = 0; i < BM / 16; ++i) {
    const Piece<A_TRANSPOSED> piece(i);
    const Element element = a_element(operands, row + piece.index, step, piece.depth);
    cp_async<4, (C < 32)>(ring.stage().a_in_line(piece.line, piece.position), element.operand, element.source);
  }
  mbarrier_arrive_after_copies(ring.full());
}

// Fills the ring for all of this block's tiles. Threads load `b` a step ahead, across the ends of tiles too.
inline void produce(Ring ring, const Operands& operands, const Maps& maps, const SplitB* split_filters) {
  const bool is_leader = threadIdx.x % 128 == 0;
  if (A_BY_TMA && B_BY_TMA && !is_leader) return;
  LoadedB b(operands, BlockTile(blockIdx.x).column, BlockTile(blockIdx.x).first);
  for (int number = blockIdx.x; number < BlockTile::COUNT; number += gridDim.x) {
    const BlockTile tile(number), next(smaller<int>(number + gridDim.x, BlockTile::COUNT - 1));
#pragma unroll 1
    for (int step = tile.first; step < tile.last; ++step, ring.advance()) {
      const bool is_last = step + 1 == tile.last;
      const LoadedB next_b(operands, is_last ? next.column : tile.column, is_last ? next.first : step + 1);
      mbarrier_wait(ring.empty(), ring.phase ^ 1);
      if (TMA_BYTES > 0 && is_leader) {
        mbarrier_arrive_expect_tx(ring.full(), TMA_BYTES);
        if constexpr (A_BY_TMA) load_a_by_tma(ring, maps, tile.row, step);
        if constexpr (B_BY_TMA) tma_copy(&ring.stage().b, split_filters + tile.column / BN * STEPS + step, ring.full());
      }
      if constexpr (!A_BY_TMA) copy_a(ring, operands, tile.row, step);
      if constexpr (!B_BY_TMA) {
        b.split_into(ring.stage().b);
        fence_proxy_async();
        __syncwarp();
        if (threadIdx.x % 32 == 0) mbarrier_arrive(ring.full());
        b = next_b;
      }
    }
  }
}
