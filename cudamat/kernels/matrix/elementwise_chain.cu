// Runs a chain of large elementwise ops in one pass over memory. Constant: HAS_RARE.
//
// The kernel interprets the chain, so a new chain needs no compile, and each op rounds as it does alone. A thread uses
// only its own elements of a slot, so no thread waits for another.
#include "common/async_copy.cuh"
#include "matrix/chain.h"
#include "matrix/operands.cuh"

// A thread has several groups of four elements, so that decoding an op costs little for each.
constexpr int GROUP_STRIDE = 32 * 4, GROUPS = CHAIN_TILE / GROUP_STRIDE;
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
  bool moves_vectors(const float* matrix) const {
    return left >= CHAIN_TILE - GROUP_STRIDE + 4 && u64(matrix) % 16 == 0;
  }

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
#pragma unroll(KIND < UNIFORM ? GROUPS : 1)
    for (int at = 0; at < CHAIN_TILE; at += GROUP_STRIDE) {
      float v[4];
      read_operand<KIND>(op, first + at, smaller(left - at, 4), v);
      store(slot(number) + at, v);
    }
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

// Applies a formula from FIRST to LAST, which it finds by bisection. v(group, i) gives the second operand.
template <int FIRST, int LAST, class Operand>
inline void apply_among(int formula, Values& x, Operand v, Coefficients by) {
  constexpr int MIDDLE = (FIRST + LAST) / 2;
  if constexpr (FIRST == LAST)
    for_each_element([&](int group, int i) { x[group][i] = apply_formula(FIRST, x[group][i], v(group, i), by); });
  else if (formula <= MIDDLE) apply_among<FIRST, MIDDLE>(formula, x, v, by);
  else apply_among<MIDDLE + 1, LAST>(formula, x, v, by);
}

template <class T, int N> inline void rotate(T (&items)[N]) {
  T rotated[N];
#pragma unroll
  for (int i = 0; i < N; ++i) memcpy(&rotated[i], &items[(i + 1) % N], sizeof(T));
  memcpy(items, rotated, sizeof(items));
}

// A copy of these formulas for each element would take long to compile. Registers cannot be indexed, so they rotate.
inline void apply_rare(int formula, Values& x, Values& v, Coefficients by) {
  __builtin_assume(formula >= POWER);
#pragma unroll 1
  for (int group = 0; group < GROUPS; ++group, rotate(x), rotate(v)) {
#pragma unroll 1
    for (int i = 0; i < 4; ++i, rotate(x[0]), rotate(v[0])) x[0][0] = apply_formula(formula, x[0][0], v[0][0], by);
  }
}

inline void apply(int formula, const Elementwise& op, const Part& part, int v_slot, Values& x) {
  const auto scalar = [&](int, int) { return op.scalar; };
  Values v;
  if (v_slot != NO_SLOT) part.recall(v_slot, v);
  else if (formula >= ADD && formula <= MULTIPLY)
    return apply_among<ADD, MULTIPLY>(formula, x, scalar, op.coefficients);
  else if (formula >= EXP && formula <= TANH) return apply_among<EXP, TANH>(formula, x, scalar, op.coefficients);
  else for_each_element([&](int group, int i) { v[group][i] = op.scalar; });
  if (HAS_RARE && formula >= POWER) apply_rare(formula, x, v, op.coefficients);
  else apply_among<0, POWER - 1>(formula, x, [&](int group, int i) { return v[group][i]; }, op.coefficients);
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
  cp_async_commit();
#pragma unroll 1
  for (u32 rest = chain.broadcasts; rest; rest &= rest - 1) {
    const int i = __ffs(rest) - 1, spread = batch.spreads[i], slot = chain.routes[i].v;
    if (spread == COLUMN) part.broadcast<COLUMN>(batch.ops[i], slot);
    else if (spread == ROW) part.broadcast<ROW>(batch.ops[i], slot);
    else if (spread == UNIFORM) part.broadcast<UNIFORM>(batch.ops[i], slot);
    else part.broadcast<NORMAL>(batch.ops[i], slot);
  }
  cp_async_wait<0>();
  Values x = {};
#pragma unroll 1
  for (int i = 0; i < batch.count; ++i) {
    const Elementwise& op = batch.ops[i];
    const Route& route = chain.routes[i];
    if (route.x != NO_SLOT) part.recall(route.x, x);
    apply(batch.formulas[i], op, part, route.v, x);
    if (route.old != NO_SLOT) {
      Values old;
      part.recall(route.old, old);
      for_each_element([&](int group, int j) { x[group][j] = fmaf(op.keep, old[group][j], x[group][j]); });
    }
    if (route.saved != NO_SLOT) part.write(part.slot(route.saved), x, true);
    if (route.is_stored) part.write(op.out + first, x, part.moves_vectors(op.out));
  }
}
