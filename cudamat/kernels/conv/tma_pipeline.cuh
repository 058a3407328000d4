// A ring buffer of STAGES stages in shared memory. TMA fills each stage with one step of the GEMM's operands.
//
// Channels are loaded in blocks of 64, and a short last block arrives padded with zeros. If every window is one pixel
// (POINTWISE), the image is read as a plain matrix. A step is one tap of a block or, with PATCHES, all of its taps.
#pragma once
#include "conv/gate.cuh"
#include "conv/patches.cuh"

constexpr int CHANNEL_BLOCKS = ceil_div(C, LINE), OWN_STEPS = (PATCHES ? 1 : TAPS) * CHANNEL_BLOCKS;
constexpr int STEPS = OWN_STEPS + ceil_div(SHORTCUT_C, LINE);  // A weight gradient steps through the points instead.
constexpr int STRIP_BYTES = PATCHES ? Patch::PITCH : BOX_BYTES, A_BYTES = BM / 64 * STRIP_BYTES;
constexpr int B_BYTES = B_TRANSPOSED ? ceil_div(BN, LINE) * BOX_BYTES : BN * LINE_BYTES;
// With KEEPS_FILTERS, a block loads the filters of every step once, with its first tile, and they stay after the ring.
constexpr int FILTER_BLOCKS = Patch::IS_NARROW ? ceil_div(Patch::SLICES, 4) : PATCHES ? TAPS * STEPS : STEPS;
constexpr int STAGE_BYTES = A_BYTES + (KEEPS_FILTERS ? 0 : B_BYTES);
constexpr int KEPT_BYTES = KEEPS_FILTERS ? FILTER_BLOCKS * B_BYTES : 0;
static_assert(KEEPS_FILTERS || !PATCHES);
// The rest of a step is all zeros.
constexpr int STEP_DEPTH = MODE == WEIGHT_GRADIENT || CHANNEL_BLOCKS > 1 ? LINE : smaller(larger(C, SHORTCUT_C), LINE);
constexpr int FIRST_GATE_BARRIER = 6;  // Each warpgroup has one. Kernels may use the named barriers below it.
constexpr int RING_BYTES = STAGES * (STAGE_BYTES + 16) + KEPT_BYTES;

// A position in the ring. The mbarrier `full` completes when a stage has arrived, and `empty` completes when every
// warpgroup has finished with the stage.
struct Ring {
  u32 base, stage = 0, phase = 0;

  u32 a() const { return base + stage * STAGE_BYTES; }
  u32 b(u32 block) const { return KEEPS_FILTERS ? base + STAGES * STAGE_BYTES + block * B_BYTES : a() + A_BYTES; }
  u32 full() const { return base + STAGES * STAGE_BYTES + KEPT_BYTES + 16 * stage; }
  u32 empty() const { return full() + 8; }
  void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// Loads one channel block, counted over all taps, of the windows that start at `point`.
inline void load_im2col(u32 to, const TensorMap& image, u32 barrier, u32 point, u32 channel_block) {
  const u32 tap = channel_block / CHANNEL_BLOCKS, channel = channel_block % CHANNEL_BLOCKS * LINE;
  const Corner corner = window_corner(point);
  if constexpr (POINTWISE) tma_load(to, image, barrier, channel, point);
  else
    tma_load_im2col(to, image, barrier, channel, corner.x, corner.y, corner.image, tap % S * DILATION_X,
                    tap / S * DILATION_Y);
}

// The tensor maps of a GEMM. Without a shortcut, its two are unused.
struct Maps {
  TensorMap image, other, shortcut_image, shortcut_filters;

  void prefetch() const {
    prefetch_tensor_map(other), prefetch_tensor_map(image);
    if constexpr (SHORTCUT_C > 0) prefetch_tensor_map(shortcut_filters), prefetch_tensor_map(shortcut_image);
  }

  // Loads a step of the rows from `point` on.
  void load_rows(u32 to, u32 barrier, u32 point, u32 step) const {
    if (SHORTCUT_C > 0 && step >= OWN_STEPS) tma_load(to, shortcut_image, barrier, (step - OWN_STEPS) * LINE, point);
    else load_im2col(to, image, barrier, point, step);
  }

  // Loads a block of the forward pass's filters from `first` on.
  void load_filters(u32 to, u32 barrier, u32 first, u32 block) const {
    if (SHORTCUT_C > 0 && block >= OWN_STEPS)
      tma_load(to, shortcut_filters, barrier, (block - OWN_STEPS) * LINE, 0, first);
    else tma_load(to, other, barrier, block % CHANNEL_BLOCKS * LINE, block / CHANNEL_BLOCKS, first);
  }
};

// Waits for a stage, and applies the gate to a warpgroup's STRIPS strips of it, the first of which starts at `point`.
template <int STRIPS> inline void await_gated(const Ring& ring, const In* gate, int first_strip, u32 point, u32 step) {
  constexpr int PIECES = STEP_DEPTH > 32 ? 8 : 4, DOWN = 128 / PIECES, ROUNDS = 64 / DOWN;
  const u32 piece = threadIdx.x % PIECES, row = threadIdx.x % 128 / PIECES;
  // TMA swizzles the 16-byte pieces of a line by the line's number.
  const u32 own = ring.a() + first_strip * BOX_BYTES + row * LINE_BYTES + 16 * (piece ^ row % 8);
#pragma unroll
  for (int strip = 0; strip < STRIPS; ++strip) {
    Vector<In, 8> factors[ROUNDS];
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i)
      factors[i] = load_gate<8>(gate, point + 64 * strip + row + i * DOWN, step * LINE + 8 * piece);
    if (strip == 0) mbarrier_wait(ring.full(), ring.phase);
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i)
      apply_gate(__cvta_shared_to_generic(own + strip * BOX_BYTES + i * DOWN * LINE_BYTES), factors[i]);
  }
  fence_proxy_async();
  named_barrier_sync<128>(FIRST_GATE_BARRIER + threadIdx.x / 128);
}

// Accumulates a warpgroup's STRIPS strips of 64 rows over the tile's steps.
template <int STRIPS, class BlockTile>
inline void multiply_steps(Ring& ring, float (&sums)[STRIPS][BN / 2], int first_strip, const BlockTile& tile,
                           const In* gate) {
  const bool is_leader = threadIdx.x % 128 == 0;
  const int first = tile.first, last = tile.last;
  u32 previous = 0;
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
  // These versions serialize every wgmma if the accumulators enter the loop undefined.
#pragma unroll
  for (int strip = 0; strip < STRIPS; ++strip) {
#pragma unroll
    for (int i = 0; i < BN / 2; ++i) sums[strip][i] = 0;
    fence_accumulators(sums[strip]);
  }
#endif
#pragma unroll 1
  for (int step = first; step < last; ++step, ring.advance()) {
    if constexpr (HAS_GATE) await_gated<STRIPS>(ring, gate, first_strip, tile.row + 64 * first_strip, step);
    else mbarrier_wait(ring.full(), ring.phase);
    const u32 rows = ring.a() + first_strip * STRIP_BYTES;
    const u64 a = PATCHES ? Patch::descriptor(rows) : operand_descriptor(rows), b = operand_descriptor(ring.b(step));
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < (PATCHES ? Patch::SLICES : ceil_div(STEP_DEPTH, 16)); ++slice) {
      const int depth = PATCHES ? Patch::filter_depth(slice) : 16 * slice;
      const int a_offset = PATCHES ? Patch::offset(slice) : depth * (A_TRANSPOSED ? LINE_BYTES : 2);
      const int b_offset = PATCHES * Patch::filter_block(slice) * B_BYTES + depth * (B_TRANSPOSED ? LINE_BYTES : 2);
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip)
        wgmma<In, BN, A_TRANSPOSED, B_TRANSPOSED>(sums[strip], advanced(a, a_offset + strip * STRIP_BYTES),
                                                  advanced(b, b_offset), slice || step > first);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (is_leader && step > first) mbarrier_arrive(previous);
    previous = ring.empty();
  }
  wgmma_wait<0>();
  if (is_leader) mbarrier_arrive(previous);
}
