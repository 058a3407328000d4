// All time steps of a recurrent layer's forward or backward pass. The blocks must run at the same time.
//
// An item is UNITS units of eight cases. In each round a block waits for those cases' published rows, multiplies them
// by its units' rows of `weights`, and finishes a unit of a case on each thread. The warps form WARPS_DOWN groups
// of those rows, and share the depth within each. With HOLDS_WEIGHTS, a block's items all have the same units, and
// their weights stay in registers; otherwise the caches keep what they can. The constants come from ops/recurrent.py.
#include "recurrent/cells.h"
#include "recurrent/exchange.cuh"
#include "common/mma.cuh"

struct Math {
  using Type = In;
  static float read(In x) { return widen(x); }
  static In written(float x) { return narrow<In>(x); }
  static void publish(In* to, float x) { publish_element(to, x); }
  static float logistic(float x) { return sizeof(In) == 4 ? 1 / (1 + expf(-x)) : __fdividef(1, 1 + __expf(-x)); }
  static float tanh(float x) { return sizeof(In) == 4 ? tanhf(x) : 2 * logistic(2 * x) - 1; }
};
using Cells = Choice<BACKWARD, BackwardCells<Math>, ForwardCells<Math>>::Type;

constexpr int THREADS = 256, TILE = 8, GATES = CELL == LSTM_CELL ? 4 : CELL == GRU_CELL ? 3 : 1;
constexpr int FORESIGHT = 2;  // rounds; a place that is published into must be in the cache too
constexpr int PRODUCTS = BACKWARD ? 1 : GATES, LINES = PRODUCTS * UNITS;  // of a unit, and of an item
constexpr int DEPTH = BACKWARD ? GATES_PITCH : PITCH, V = sizeof(In) == 2 && DEPTH % 8 == 0 ? 8 : 4;
constexpr int SLICES = ceil_div(HIDDEN, UNITS), ITEMS = SLICES * ceil_div(CASES, TILE);
constexpr int WARPS_ACROSS = THREADS / 32 / WARPS_DOWN, OWN_LINES = LINES / WARPS_DOWN;
// Four lanes take a vector each of one stretch of the depth. A warp waits for AT_ONCE stretches together.
constexpr int STRETCHES = ceil_div(DEPTH, 4 * V * WARPS_ACROSS), AT_ONCE = smaller(STRETCHES, 8);

template <int ROWS, int CHANNELS, int ROW_PITCH> inline void clear_padding(In* rows) {
  constexpr int SPARE = ROW_PITCH - CHANNELS;
  if constexpr (SPARE > 0)
    for (i64 i = blockIdx.x * THREADS + threadIdx.x; rows && i < i64(ROWS) * SPARE; i += gridDim.x * THREADS)
      rows[i / SPARE * ROW_PITCH + CHANNELS + i % SPARE] = In{};
}

inline void prepare(const ForwardCells<Math>& cells) {
  expect_elements<CASES * STEPS, HIDDEN, PITCH, V>(cells.previous);
  clear_padding<CASES * STEPS, HIDDEN, PITCH>(cells.y);
  clear_padding<CASES, HIDDEN, PITCH>(cells.final_state), clear_padding<CASES, HIDDEN, PITCH>(cells.final_cell);
}

inline void prepare(const BackwardCells<Math>& cells) {
  expect_elements<CASES * STEPS, GATES * HIDDEN, GATES_PITCH, V>(cells.recurrent);
  if (CELL == GRU_CELL) clear_padding<CASES * STEPS, GATES * HIDDEN, GATES_PITCH>(cells.projected);
  clear_padding<CASES, HIDDEN, PITCH>(cells.initial_state), clear_padding<CASES, HIDDEN, PITCH>(cells.initial_cell);
}

// A lane's part in the products of an item.
struct Multiplier {
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int first_line = warp / WARPS_ACROSS * OWN_LINES;
  const In* weights;
  Vector<In, V> held[HOLDS_WEIGHTS ? STRETCHES : 1][OWN_LINES / 8];

  explicit Multiplier(const In* weights) : weights(weights) {
#pragma unroll
    for (int stretch = 0; stretch < (HOLDS_WEIGHTS ? STRETCHES : 0); ++stretch)
#pragma unroll
      for (int i = 0; i < OWN_LINES / 8; ++i)
        held[stretch][i] = weights_of(blockIdx.x % SLICES, 8 * i + group, stretch);
  }

  int depth_of(int stretch) const { return ((warp % WARPS_ACROSS * STRETCHES + stretch) * 4 + quarter) * V; }

  // What lies beyond the weights is replaced by their last, and is multiplied by zeros or never used.
  Vector<In, V> weights_of(int slice, int line, int stretch) const {
    const int unit = smaller(slice * UNITS + (first_line + line) % UNITS, HIDDEN - 1);
    const i64 row = (first_line + line) / UNITS * HIDDEN + unit;
    return load<V>(weights + row * DEPTH + smaller(depth_of(stretch), DEPTH - V));
  }

  void await(const In* row, int first, Vector<In, V> (&seen)[AT_ONCE]) const {
    bool is_wanted[AT_ONCE], waits;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) seen[i] = {}, is_wanted[i] = first + i < STRETCHES && depth_of(first + i) < DEPTH;
    do {
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        if (is_wanted[i]) seen[i] = look_at<V>(row + depth_of(first + i));
      waits = false;
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) waits |= is_wanted[i] = is_missing(seen[i]);
    } while (__any_sync(ALL_LANES, waits));
  }

  // `row` is the published one of this lane's case. `parts` gets the warp's share of the depth.
  void multiply(const In* row, int slice, float (&parts)[TILE][LINES + 4]) const {
    constexpr int CHAINS = USES_TENSOR_CORES && OWN_LINES <= 32 ? 2 : 1;  // so that no product waits for the last
    float sums[CHAINS][USES_TENSOR_CORES ? OWN_LINES / 4 : OWN_LINES] = {};
#pragma unroll HOLDS_WEIGHTS ? STRETCHES : 1
    for (int first = 0; first < STRETCHES; first += AT_ONCE) {
      Vector<In, V> seen[AT_ONCE];
      await(row, first, seen);
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i >= STRETCHES) break;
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
        parts[2 * quarter + i % 2][first_line + i / 2 * 8 + group] = sum;
      } else {
        sum += __shfl_xor_sync(ALL_LANES, sum, 1), sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        if (quarter == i % 4) parts[group][first_line + i] = sum;
      }
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void recurrent(const Cells cells, const In* weights,
                                                                   u64* arrivals) {
  constexpr Sweep HOW{CELL, CASES, STEPS, HIDDEN, IS_REVERSED, PITCH, GATES_PITCH, LENGTHS_PITCH};
  __shared__ float parts[2][WARPS_ACROSS][TILE][LINES + 4];  // items take turns, so that one barrier serves each
  prepare(cells);
  const Multiplier multiplier(weights);
  meet_grid(arrivals);

  const int slot = threadIdx.x / UNITS, line = threadIdx.x % UNITS;
  const auto for_each_item = [&](auto body) {
#pragma unroll 1
    for (int item = blockIdx.x; item < ITEMS; item += BLOCKS) {
      const int row = item / SLICES * TILE + slot, unit = item % SLICES * UNITS + line;
      body(item, row, unit, slot < TILE && row < CASES && unit < HIDDEN);
      if (ITEMS == BLOCKS) break;
    }
  };
  for_each_item([&](int, int row, int unit, bool exists) {
    if (exists) cells.start(HOW, row, unit);
  });
  int turn = 0;
#pragma unroll 1
  for (int round = 0; round < Cells::rounds(HOW); ++round)
    for_each_item([&](int item, int row, int unit, bool exists) {
      Cells::Fetched fetched;
      if (exists) fetched = cells.fetch(HOW, row, unit, round);
      if (exists && unit % 8 == 0 && round + FORESIGHT < STEPS)
        cells.foresee(HOW, row, unit, round + FORESIGHT, [](const void* place) {
          asm volatile("prefetch.global.L2 [%0];" : : "l"(place));
        });
      float products[4] = {};
      if (const int time = Cells::source_time(HOW, round); time >= 0) {
        const i64 own_case = smaller(item / SLICES * TILE + multiplier.group, CASES - 1);
        const In* published = cells.published() + (own_case * STEPS + time) * DEPTH;
        multiplier.multiply(published, item % SLICES, parts[turn ^= 1][multiplier.warp % WARPS_ACROSS]);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < PRODUCTS * WARPS_ACROSS; ++i)
          if (exists) products[i % PRODUCTS] += parts[turn][i / PRODUCTS][slot][i % PRODUCTS * UNITS + line];
      }
      if (exists) cells.finish(HOW, row, unit, round, fetched, products);
    });
}
