// Runs a chain of large elementwise ops in one pass over memory. Constant: HAS_RARE.
//
// The kernel interprets the chain, so a new chain needs no compile, and each op rounds as it does alone. A thread uses
// only its own elements of a slot, so no thread waits for another.
#include "common/async_copy.cuh"
#include "matrix/chain.h"
#include "matrix/operands.cuh"

// A thread has several groups of four elements, so that decoding an op costs little for each.
constexpr int GROUP_STRIDE = 32 * 4, GROUPS = CHAIN_TILE / GROUP_STRIDE;
constexpr int SPAN = CHAIN_TILE - GROUP_STRIDE + 4;  // From a thread's first element to its last.
using Values = float[GROUPS][4];

template <class Body> inline void for_each_element(Body body) {
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) body(group, i);
  }
}

// A thread's elements. `left` counts from the first one to the end of the matrix, or of the tile.
struct Part {
  float* slots;
  i64 first;
  int left;

  float* slot(int number) const { return slots + number * CHAIN_TILE; }
  bool moves_vectors(const float* matrix) const { return left >= SPAN && u64(matrix) % 16 == 0; }

  void fetch(const float* matrix, int number) const {
    if (moves_vectors(matrix)) {
#pragma unroll
      for (int at = 0; at < CHAIN_TILE; at += GROUP_STRIDE) cp_async<4>(slot(number) + at, matrix + first, {at, true});
    } else {
      for_each_element([&](int group, int i) {
        const int at = group * GROUP_STRIDE + i;
        cp_async<1>(slot(number) + at, matrix + first, {at, at < left});
      });
    }
  }

  template <int KIND> void broadcast(const Elementwise& op, int number) const {
    if (KIND < UNIFORM && try_whole_groups<KIND>(op, number)) return;
#pragma unroll 1
    for (int at = 0; at < left; at += GROUP_STRIDE) {
      float v[4];
      read_operand<KIND>(op, first + at, smaller(left - at, 4), v);
      store(slot(number) + at, v);
    }
  }

  // Broadcasts a column or a row with one division, if it is easy to see that each group lies within a column.
  template <int KIND> bool try_whole_groups(const Elementwise& op, int number) const {
    if (left < SPAN || op.rows >> 31) return false;
    const u32 rows = op.rows, columns_per_step = rows > GROUP_STRIDE ? 0 : GROUP_STRIDE / rows;
    i64 column = op.size >> 32 ? first / rows : u32(first) / rows;
    u32 row = first - column * rows;
    if (rows % 4 && row + SPAN > rows) return false;
    const bool is_aligned = u64(op.v + row) % 16 == 0;
    Values v;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      float* to = slot(number) + group * GROUP_STRIDE;
      if (KIND == ROW) v[group][0] = v[group][1] = v[group][2] = v[group][3] = op.v[column];
      else if (is_aligned) cp_async<4, true>(to, op.v, {row, true});
      else
        for (int i = 0; i < 4; ++i) cp_async<1>(to + i, op.v + row, {i, true});
      row += GROUP_STRIDE - columns_per_step * rows, column += columns_per_step;
      if (row >= rows) row -= rows, ++column;
    }
    if (KIND == ROW) write(slot(number), v, true);
    return true;
  }

  void recall(int number, Values& values) const {
    for_each_element([&](int group, int i) { values[group][i] = load<4>(slot(number) + group * GROUP_STRIDE)[i]; });
  }

  void write(float* to, const Values& values, bool as_vectors) const {
    if (as_vectors) {
#pragma unroll
      for (int group = 0; group < GROUPS; ++group) store(to + group * GROUP_STRIDE, values[group]);
    } else {
      for_each_element([&](int group, int i) {
        if (group * GROUP_STRIDE + i < left) to[group * GROUP_STRIDE + i] = values[group][i];
      });
    }
  }
};

template <class T, int N> inline void rotate(T (&items)[N]) {
  T rotated[N];
#pragma unroll
  for (int i = 0; i < N; ++i) memcpy(&rotated[i], &items[(i + 1) % N], sizeof(T));
  memcpy(items, rotated, sizeof(items));
}

template <int FORMULA> inline void apply_known(Values& x, float scalar, Coefficients by) {
  for_each_element([&](int group, int i) { x[group][i] = apply_formula(FORMULA, x[group][i], scalar, by); });
}

template <int FORMULA> inline void apply_known(Values& x, Values& v, Coefficients by) {
  if constexpr (FORMULA < POWER) {
    for_each_element([&](int group, int i) { x[group][i] = apply_formula(FORMULA, x[group][i], v[group][i], by); });
  } else {  // Unrolling these formulas would take long to compile. Registers cannot be indexed, so they rotate.
#pragma unroll 1
    for (int group = 0; group < GROUPS; ++group, rotate(x), rotate(v)) {
#pragma unroll 1
      for (int i = 0; i < 4; ++i, rotate(x[0]), rotate(v[0])) x[0][0] = apply_formula(FORMULA, x[0][0], v[0][0], by);
    }
  }
}

// Applies a formula from FIRST to LAST, which it finds by bisection.
template <int FIRST, int LAST, class Operand>
inline void apply_among(int formula, Values& x, Operand& v, Coefficients by) {
  constexpr int MIDDLE = (FIRST + LAST) / 2;
  if constexpr (FIRST == LAST) apply_known<FIRST>(x, v, by);
  else if (formula <= MIDDLE) apply_among<FIRST, MIDDLE>(formula, x, v, by);
  else apply_among<MIDDLE + 1, LAST>(formula, x, v, by);
}

inline void apply(int formula, const Elementwise& op, const Part& part, int v_slot, Values& x) {
  const Coefficients by = op.coefficients;
  Values v;
  if (v_slot != NO_SLOT) part.recall(v_slot, v);
  else if (formula >= ADD && formula <= MULTIPLY) return apply_among<ADD, MULTIPLY>(formula, x, op.scalar, by);
  else if (formula >= EXP && formula <= TANH) return apply_among<EXP, TANH>(formula, x, op.scalar, by);
  else for_each_element([&](int group, int i) { v[group][i] = op.scalar; });
  if (HAS_RARE && formula >= POWER) apply_among<POWER, FORMULA_COUNT - 1>(formula, x, v, by);
  else apply_among<0, POWER - 1>(formula, x, v, by);
}

extern "C" __global__ __launch_bounds__(32 * MAX_CHAIN_WARPS,
                                        8) void elementwise_chain(const __grid_constant__ Chain chain) {
  extern __shared__ __align__(16) float shared[];
  const Batch& batch = chain.batch;
  const int warp = threadIdx.x / 32, offset = threadIdx.x % 32 * 4;
  const i64 first = (i64(blockIdx.x) * (blockDim.x / 32) + warp) * CHAIN_TILE + offset, size = batch.ops[0].size;
  if (first >= size) return;
  const Part part{shared + warp * chain.slot_count * CHAIN_TILE + offset, first,
                  int(smaller<i64>(size - first, CHAIN_TILE))};
#pragma unroll 1
  for (int i = 0; i < chain.input_count; ++i) part.fetch(chain.inputs[i], chain.input_slots[i]);
#pragma unroll 1
  for (u32 rest = chain.broadcasts; rest; rest &= rest - 1) {
    const int i = __ffs(rest) - 1, spread = batch.spreads[i], slot = chain.routes[i].v;
    if (spread == COLUMN) part.broadcast<COLUMN>(batch.ops[i], slot);
    else if (spread == ROW) part.broadcast<ROW>(batch.ops[i], slot);
    else if (spread == UNIFORM) part.broadcast<UNIFORM>(batch.ops[i], slot);
    else part.broadcast<NORMAL>(batch.ops[i], slot);
  }
  cp_async_commit();
  cp_async_wait<0>();
  Values x = {};
#pragma unroll 1
  for (int i = 0; i < batch.count; ++i) {
    const Elementwise& op = batch.ops[i];
    const Route& route = chain.routes[i];
    if (route.x != NO_SLOT) part.recall(route.x, x);
    apply(batch.formulas[i], op, part, route.v, x);
    if (route.only_forwards) continue;
    if (route.old != NO_SLOT) {
      Values old;
      part.recall(route.old, old);
      for_each_element([&](int group, int j) { x[group][j] = fmaf(op.keep, old[group][j], x[group][j]); });
    }
    if (route.saved != NO_SLOT) part.write(part.slot(route.saved), x, true);
    if (route.is_stored) part.write(op.out + first, x, part.moves_vectors(op.out));
  }
}
