// The pipeline of the `mma` and `fma` tiers. It keeps STAGES steps of both operands, each BK deep, in shared memory,
// and fills them by cp.async. A GPU without that instruction has one stage, and loads the next step into registers.
// Constants: those of implicit_gemm.cuh, In, BK, STAGES and THREADS.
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

// Calls `visit(i, line, position)` for this thread's i-th vector of a panel. A thread keeps one position for all its
// lines, so whatever depends on the position is computed once.
template <int V, class Own, class Visit> inline void for_each_vector(const Own&, Visit visit) {
  constexpr int ACROSS = Own::LENGTH / V, DOWN = THREADS / ACROSS;
  const int position = threadIdx.x % ACROSS * V, own_line = threadIdx.x / ACROSS;
  if (THREADS % ACROSS && own_line >= DOWN) return;
#pragma unroll
  for (int i = 0; i < ceil_div(Own::LINES, DOWN); ++i)
    if (const int line = own_line + i * DOWN; (i + 1) * DOWN <= Own::LINES || line < Own::LINES)
      visit(i, line, position);
}

// A fill is one asynchronous COPY, or a LOAD into registers and a later STORE.
enum Move { COPY, LOAD, STORE };

// Holds a thread's vectors of a panel between those two. The spare words cost no registers.
template <int SIZE> using HeldPanel = u32[2 * SIZE * BK / THREADS + 4];
struct Held {
  HeldPanel<BM> a;
  HeldPanel<BN> b;
};

// Fills a panel from `source(line, position)`.
template <Move MOVE, int RUN, class Destination, class Locate>
inline void fill(Destination& panel, u32* held, const In* operand, int first_line, int first_position, Locate source) {
  constexpr int V = PANEL_VECTOR<RUN>, WORDS = V * sizeof(In) / 4;
  for_each_vector<V>(panel, [&](int i, int line, int position) {
    In* to = &panel.lines[line][position];
    const Source from = source(first_line + line, first_position + position);
    if constexpr (MOVE == COPY) return cp_async<V, THROUGH_L1>(to, operand, from);
    auto vector = MOVE == LOAD ? load_or_zeros<V>(operand, from) : Vector<In, V>{};
#pragma unroll
    for (int j = 0; j < WORDS; ++j) {
      if constexpr (MOVE == LOAD) held[i * WORDS + j] = vector.word[j];
      else vector.word[j] = held[i * WORDS + j];
    }
    if constexpr (MOVE == STORE) *reinterpret_cast<Vector<In, V>*>(to) = vector;
  });
}

template <Move MOVE>
inline void fill_stage(Stage& stage, Held& held, const Operands& operands, const BlockTile& tile, int step) {
  const int depth = step * BK;
  const In *image = operands.image, *other = operands.other;
  if (const int channel = depth - OWN_STEPS * BK; SHORTCUT_C > 0 && channel >= 0) {
    fill<MOVE, SHORTCUT_C>(stage.a, held.a, operands.shortcut_image, tile.row, channel,
                           [](u32 i, u32 j) { return matrix_element<POINTS, SHORTCUT_C>(i, j); });
    fill<MOVE, SHORTCUT_C>(stage.b, held.b, operands.shortcut_filters, tile.column, channel,
                           [](u32 i, u32 j) { return matrix_element<FILTERS, SHORTCUT_C>(i, j); });
    return;
  }
  const auto im2col = [](u32 point, u32 index) { return im2col_element(point, index); };
  if constexpr (MODE == WEIGHT_GRADIENT) {
    fill<MOVE, DY_PITCH>(stage.a, held.a, other, depth, tile.row,
                         [](u32 i, u32 j) { return matrix_element<POINTS, DY_PITCH>(i, j); });
    fill<MOVE, C>(stage.b, held.b, image, depth, tile.column, im2col);
    return;
  }
  fill<MOVE, C>(stage.a, held.a, image, tile.row, depth, im2col);
  if constexpr (MODE == FORWARD)
    fill<MOVE, DEPTH>(stage.b, held.b, other, tile.column, depth,
                      [](u32 i, u32 j) { return matrix_element<FILTERS, DEPTH>(i, j); });
  else
    fill<MOVE, COLUMNS>(stage.b, held.b, other, depth, tile.column,
                        [](u32 i, u32 j) { return flipped_filter_element(i, j); });
}

// Applies the gate to the vectors that this thread has filled in, which it can see without a barrier.
inline void gate_stage(Stage& stage, const Operands& operands, const BlockTile& tile, int step) {
  if constexpr (HAS_GATE)
    for_each_vector<PANEL_VECTOR<C>>(stage.a, [&](int, int line, int position) {
      apply_gate(&stage.a.lines[line][position],
                 load_gate<PANEL_VECTOR<C>>(operands.gate, tile.row + line, step * BK + position));
    });
}

// Calls `multiply(stage)` for each step of the tile's range of the depth, while later steps load.
template <class Multiply>
inline void for_each_stage(const Operands& operands, const BlockTile& tile, Multiply multiply) {
  extern __shared__ Stage stages[];
  Held held = {};
  if constexpr (STAGES == 1) {
    fill_stage<LOAD>(stages[0], held, operands, tile, tile.first);
#pragma unroll 1
    for (int step = tile.first; step < tile.last; ++step) {
      fill_stage<STORE>(stages[0], held, operands, tile, step);
      gate_stage(stages[0], operands, tile, step);
      __syncthreads();  // The stage is visible to all threads.
      if (step + 1 < tile.last) fill_stage<LOAD>(stages[0], held, operands, tile, step + 1);
      multiply(stages[0]);
      __syncthreads();  // All have finished with it.
    }
  } else {
#pragma unroll
    for (int ahead = 0; ahead < STAGES - 1; ++ahead) {
      if (tile.first + ahead < tile.last) fill_stage<COPY>(stages[ahead], held, operands, tile, tile.first + ahead);
      cp_async_commit();
    }
    int current = 0, free_stage = STAGES - 1;
#pragma unroll 1
    for (int step = tile.first; step < tile.last; ++step) {
      cp_async_wait<STAGES - 2>();
      gate_stage(stages[current], operands, tile, step);
      __syncthreads();  // The current stage is visible to all threads, and all have finished with the free one.
      if (step + STAGES - 1 < tile.last) fill_stage<COPY>(stages[free_stage], held, operands, tile, step + STAGES - 1);
      cp_async_commit();
      multiply(stages[current]);
      free_stage = current, current = current + 1 == STAGES ? 0 : current + 1;
    }
  }
}
