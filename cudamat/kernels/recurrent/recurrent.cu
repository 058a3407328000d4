// A persistent kernel for all time steps of a recurrent layer's forward or backward pass. All its blocks must be
// resident at the same time.
//
// An item is UNITS units of eight samples. In each round a block waits for those samples' published rows, multiplies
// them by its units' rows of `weights`, and finishes one unit of one sample per thread. The warps form WARPS_DOWN
// groups, which split those rows, and the warps of a group split the depth. With HOLDS_WEIGHTS, all items of a block
// have the same units, whose weights stay in registers; otherwise the weights rely on the caches. The constants come
// from ops/recurrent.py.
#include "common/mma.cuh"
#include "recurrent/cells.h"
#include "recurrent/exchange.cuh"

struct Math {
  using Type = In;
  static float read(In x) { return widen(x); }
  static In written(float x) { return narrow<In>(x); }
  static void publish(In* to, float x) { publish_element(to, x); }
  static float logistic(float x) { return sizeof(In) == 4 ? sigmoid(x) : __fdividef(1, 1 + __expf(-x)); }
  static float tanh(float x) { return sizeof(In) == 4 ? tanhf(x) : 2 * logistic(2 * x) - 1; }
};
using Cells = Choice<BACKWARD, BackwardCells<Math>, ForwardCells<Math>>::Type;

constexpr int THREADS = 256, TILE = 8, GATES = CELL == LSTM_CELL ? 4 : CELL == GRU_CELL ? 3 : 1;
constexpr int PREFETCH_ROUNDS = 2;  // An address that will be published to must be in the cache too.
constexpr int PRODUCTS = BACKWARD ? 1 : GATES, LINES = PRODUCTS * UNITS;  // dot products per unit, and per item
constexpr int DEPTH = BACKWARD ? GATES_PITCH : PITCH, V = sizeof(In) == 2 && DEPTH % 8 == 0 ? 8 : 4;
constexpr int SLICES = ceil_div(HIDDEN, UNITS), ITEMS = SLICES * ceil_div(SAMPLES, TILE);
constexpr int WARPS_ACROSS = THREADS / 32 / WARPS_DOWN, OWN_LINES = LINES / WARPS_DOWN;
// Four lanes each take one vector of a chunk of the depth. A warp waits for AT_ONCE chunks together.
constexpr int CHUNKS = ceil_div(DEPTH, 4 * V * WARPS_ACROSS), AT_ONCE = smaller(CHUNKS, 8);

template <int ROWS, int CHANNELS, int ROW_PITCH> inline void clear_padding(In* rows) {
  constexpr int SPARE = ROW_PITCH - CHANNELS;
  if constexpr (SPARE > 0)
    for (i64 i = blockIdx.x * THREADS + threadIdx.x; rows && i < i64(ROWS) * SPARE; i += gridDim.x * THREADS)
      rows[i / SPARE * ROW_PITCH + CHANNELS + i % SPARE] = In{};
}

inline void prepare(const ForwardCells<Math>& cells) {
  mark_missing<SAMPLES * STEPS, HIDDEN, PITCH, V>(cells.previous);
  clear_padding<SAMPLES * STEPS, HIDDEN, PITCH>(cells.y);
  clear_padding<SAMPLES, HIDDEN, PITCH>(cells.final_state), clear_padding<SAMPLES, HIDDEN, PITCH>(cells.final_cell);
}

inline void prepare(const BackwardCells<Math>& cells) {
  mark_missing<SAMPLES * STEPS, GATES * HIDDEN, GATES_PITCH, V>(cells.recurrent);
  if (CELL == GRU_CELL) clear_padding<SAMPLES * STEPS, GATES * HIDDEN, GATES_PITCH>(cells.projected);
  clear_padding<SAMPLES, HIDDEN, PITCH>(cells.initial_state), clear_padding<SAMPLES, HIDDEN, PITCH>(cells.initial_cell);
}

// One lane's part of an item's matmul.
struct WarpMatmul {
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int first_line = warp / WARPS_ACROSS * OWN_LINES;
  const In* weights;
  Vector<In, V> held[HOLDS_WEIGHTS ? CHUNKS : 1][OWN_LINES / 8];

  explicit WarpMatmul(const In* weights) : weights(weights) {
#pragma unroll
    for (int chunk = 0; chunk < (HOLDS_WEIGHTS ? CHUNKS : 0); ++chunk)
#pragma unroll
      for (int i = 0; i < OWN_LINES / 8; ++i) held[chunk][i] = weights_of(blockIdx.x % SLICES, 8 * i + group, chunk);
  }

  int depth_of(int chunk) const { return ((warp % WARPS_ACROSS * CHUNKS + chunk) * 4 + quarter) * V; }

  // Indices beyond the weights are clamped. Those values are multiplied by zeros or never used.
  Vector<In, V> weights_of(int slice, int line, int chunk) const {
    const int unit = smaller(slice * UNITS + (first_line + line) % UNITS, HIDDEN - 1);
    const i64 row = (first_line + line) / UNITS * HIDDEN + unit;
    return load<V>(weights + row * DEPTH + smaller(depth_of(chunk), DEPTH - V));
  }

  void poll(const In* row, int first, Vector<In, V> (&seen)[AT_ONCE]) const {
    bool is_wanted[AT_ONCE], waits;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) seen[i] = {}, is_wanted[i] = first + i < CHUNKS && depth_of(first + i) < DEPTH;
    do {
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        if (is_wanted[i]) seen[i] = load_relaxed<V>(row + depth_of(first + i));
      waits = false;
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) waits |= is_wanted[i] = is_missing(seen[i]);
    } while (__any_sync(ALL_LANES, waits));
  }

  // `row` is the published row of this lane's sample. `partials` gets the sums over the warp's range of the depth.
  void multiply(const In* row, int slice, float (&partials)[TILE][LINES + 4]) const {
    // Two chains keep each mma from waiting for the previous one.
    constexpr int CHAINS = USES_TENSOR_CORES && OWN_LINES <= 32 ? 2 : 1;
    float sums[CHAINS][USES_TENSOR_CORES ? OWN_LINES / 4 : OWN_LINES] = {};
#pragma unroll HOLDS_WEIGHTS ? CHUNKS : 1
    for (int first = 0; first < CHUNKS; first += AT_ONCE) {
      Vector<In, V> seen[AT_ONCE];
      poll(row, first, seen);
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i >= CHUNKS) break;
        if constexpr (USES_TENSOR_CORES) {
          const auto eighth = [&](int line) {
            return HOLDS_WEIGHTS ? held[first + i][line / 8] : weights_of(slice, line + group, first + i);
          };
#pragma unroll
          for (int line = 0; line < OWN_LINES; line += 16) {
            const auto upper = eighth(line), lower = eighth(line + 8);
#pragma unroll
            for (int k = 0; k < 4; k += 2)
              mma(sums[k / 2 % CHAINS] + line / 4, {upper.word[k], lower.word[k], upper.word[k + 1], lower.word[k + 1]},
                  seen[i].word[k], seen[i].word[k + 1]);
          }
        } else {
#pragma unroll
          for (int line = 0; line < OWN_LINES; ++line) {
            const auto own = weights_of(slice, line, first + i);
#pragma unroll
            for (int k = 0; k < V; ++k) sums[0][line] += own[k] * seen[i][k];
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < int(sizeof(sums[0]) / 4); ++i) {
      float sum = CHAINS == 2 ? sums[0][i] + sums[CHAINS - 1][i] : sums[0][i];
      if constexpr (USES_TENSOR_CORES) {
        partials[2 * quarter + i % 2][first_line + i / 2 * 8 + group] = sum;
      } else {
        sum += __shfl_xor_sync(ALL_LANES, sum, 1), sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        if (quarter == i % 4) partials[group][first_line + i] = sum;
      }
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void recurrent(const Cells cells, const In* weights,
                                                                   u64* arrivals) {
  constexpr Recurrence CONFIG{CELL, SAMPLES, STEPS, HIDDEN, IS_REVERSED, PITCH, GATES_PITCH, LENGTHS_PITCH};
  __shared__ float partials[2][WARPS_ACROSS][TILE][LINES + 4];  // Double buffering lets each item use only one barrier.
  prepare(cells);
  const WarpMatmul matmul(weights);
  grid_barrier(arrivals);

  const int slot = threadIdx.x / UNITS, line = threadIdx.x % UNITS;
  const auto for_each_item = [&](auto body) {
#pragma unroll 1
    for (int item = blockIdx.x; item < ITEMS; item += BLOCKS) {
      const int row = item / SLICES * TILE + slot, unit = item % SLICES * UNITS + line;
      body(item, row, unit, slot < TILE && row < SAMPLES && unit < HIDDEN);
      if (ITEMS == BLOCKS) break;
    }
  };
  for_each_item([&](int, int row, int unit, bool exists) {
    if (exists) cells.start(CONFIG, row, unit);
  });
  int turn = 0;
#pragma unroll 1
  for (int round = 0; round < Cells::rounds(CONFIG); ++round)
    for_each_item([&](int item, int row, int unit, bool exists) {
      Cells::Fetched fetched;
      if (exists) fetched = cells.fetch(CONFIG, row, unit, round);
      if (exists && unit % 8 == 0 && round + PREFETCH_ROUNDS < STEPS)
        cells.for_each_prefetch(CONFIG, row, unit, round + PREFETCH_ROUNDS, [](const void* address) {
          asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
        });
      float products[4] = {};
      if (const int time = Cells::source_time(CONFIG, round); time >= 0) {
        const i64 own_sample = smaller(item / SLICES * TILE + matmul.group, SAMPLES - 1);
        const In* published = cells.published() + (own_sample * STEPS + time) * DEPTH;
        matmul.multiply(published, item % SLICES, partials[turn ^= 1][matmul.warp % WARPS_ACROSS]);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < PRODUCTS * WARPS_ACROSS; ++i)
          if (exists) products[i % PRODUCTS] += partials[turn][i / PRODUCTS][slot][i % PRODUCTS * UNITS + line];
      }
      if (exists) cells.finish(CONFIG, row, unit, round, fetched, products);
    });
}
