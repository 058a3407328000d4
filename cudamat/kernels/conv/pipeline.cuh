// The cp.async pipeline of the `mma` and `fma` tiers. It keeps STAGES steps of both operands, each BK deep, in shared
// memory. Constants: those of implicit_gemm.cuh, In, BK, STAGES and THREADS.
#pragma once
#include "conv/gate.cuh"

constexpr bool THROUGH_L1 = C < 32;  // With few channels, adjacent windows share cache lines.
constexpr int OWN_STEPS = ceil_div(DEPTH, BK);
using BlockTile = Tile<COLUMNS, OWN_STEPS + ceil_div(SHORTCUT_C, BK)>;

// SIZE x BK elements of an operand, in their order in global memory. Lines are padded to avoid bank conflicts.
template <int SIZE, bool IS_TRANSPOSED> struct Panel {
  static constexpr bool TRANSPOSED = IS_TRANSPOSED;
  static constexpr int LINES = TRANSPOSED ? BK : SIZE, LENGTH = TRANSPOSED ? SIZE : BK;
  static constexpr int PITCH = LENGTH + (TRANSPOSED ? 8 : 16 / sizeof(In));
  alignas(16) In lines[LINES][PITCH];

  const In* at(int index, int depth) const { return TRANSPOSED ? &lines[depth][index] : &lines[index][depth]; }
};

struct Stage {
  Panel<BM, A_TRANSPOSED> a;
  Panel<BN, B_TRANSPOSED> b;
};
static_assert(sizeof(Stage) * STAGES == SHARED_BYTES);

// The vectors of a panel do not straddle a run of RUN contiguous elements.
template <int RUN> constexpr int PANEL_VECTOR = RUN % 8 == 0 && sizeof(In) == 2 ? 8 : 4;

// Calls `visit(line, position)` for this thread's vectors of a panel. A thread keeps one position for all its lines, so
// whatever depends on the position is computed once.
template <int V, class Own, class Visit> inline void for_each_vector(const Own&, Visit visit) {
  constexpr int ACROSS = Own::LENGTH / V, DOWN = THREADS / ACROSS;
  const int position = threadIdx.x % ACROSS * V, own_line = threadIdx.x / ACROSS;
  if (THREADS % ACROSS && own_line >= DOWN) return;
#pragma unroll
  for (int i = 0; i < ceil_div(Own::LINES, DOWN); ++i)
    if (const int line = own_line + i * DOWN; (i + 1) * DOWN <= Own::LINES || line < Own::LINES) visit(line, position);
}

// Fills a panel from `source(line, position)`.
template <int RUN, class Destination, class Locate>
inline void fill(Destination& panel, const In* operand, int first_line, int first_position, Locate source) {
  for_each_vector<PANEL_VECTOR<RUN>>(panel, [&](int line, int position) {
    cp_async<PANEL_VECTOR<RUN>, THROUGH_L1>(&panel.lines[line][position], operand,
                                            source(first_line + line, first_position + position));
  });
}

inline void fill_stage(Stage& stage, const Operands& operands, const BlockTile& tile, int depth) {
  const In *image = operands.image, *other = operands.other;
  if (const int channel = depth - OWN_STEPS * BK; SHORTCUT_C > 0 && channel >= 0) {
    fill<SHORTCUT_C>(stage.a, operands.shortcut_image, tile.row, channel,
                     [](u32 i, u32 j) { return matrix_element<POINTS, SHORTCUT_C>(i, j); });
    fill<SHORTCUT_C>(stage.b, operands.shortcut_filters, tile.column, channel,
                     [](u32 i, u32 j) { return matrix_element<FILTERS, SHORTCUT_C>(i, j); });
    return;
  }
  const auto im2col = [](u32 point, u32 index) { return im2col_element(point, index); };
  if constexpr (MODE == WEIGHT_GRADIENT) {
    fill<DY_PITCH>(stage.a, other, depth, tile.row,
                   [](u32 i, u32 j) { return matrix_element<POINTS, DY_PITCH>(i, j); });
    fill<C>(stage.b, image, depth, tile.column, im2col);
    return;
  }
  fill<C>(stage.a, image, tile.row, depth, im2col);
  if constexpr (MODE == FORWARD)
    fill<DEPTH>(stage.b, other, tile.column, depth, [](u32 i, u32 j) { return matrix_element<FILTERS, DEPTH>(i, j); });
  else fill<COLUMNS>(stage.b, other, depth, tile.column, [](u32 i, u32 j) { return flipped_filter_element(i, j); });
}

// Calls `multiply(stage)` for each step of the tile's range of the depth.
template <class Multiply>
inline void for_each_stage(const Operands& operands, const BlockTile& tile, Multiply multiply) {
  extern __shared__ Stage stages[];
#pragma unroll
  for (int ahead = 0; ahead < STAGES - 1; ++ahead) {
    if (tile.first + ahead < tile.last) fill_stage(stages[ahead], operands, tile, (tile.first + ahead) * BK);
    cp_async_commit();
  }
  int current = 0, free_stage = STAGES - 1;
#pragma unroll 1
  for (int step = tile.first; step < tile.last; ++step) {
    cp_async_wait<STAGES - 2>();
    if constexpr (HAS_GATE)  // A thread can already see what it has copied itself.
      for_each_vector<PANEL_VECTOR<C>>(stages[current].a, [&](int line, int position) {
        apply_gate(&stages[current].a.lines[line][position],
                   load_gate<PANEL_VECTOR<C>>(operands.gate, tile.row + line, step * BK + position));
      });
    __syncthreads();  // The current stage is visible to all threads, and all have finished with the free one.
    if (step + STAGES - 1 < tile.last) fill_stage(stages[free_stage], operands, tile, (step + STAGES - 1) * BK);
    cp_async_commit();
    multiply(stages[current]);
    free_stage = current, current = current + 1 == STAGES ? 0 : current + 1;
  }
}
