// The gradient of the packed filters of narrow_groups.cuh. The strips are split into STRIP_SPLITS ranges, each of which
// writes its own ROWS rows. A thread computes RUN x V weights for one column of the window.
#include "conv/narrow_groups.cuh"

constexpr int RUNS = IN_GROUP / RUN, PER_SPLIT = VECTORS * S * RUNS;
constexpr i64 ITEMS = i64(STRIP_SPLITS) * PER_SPLIT;

extern "C" __global__ __launch_bounds__(THREADS, 2) void narrow_groups_weights(const In* image, const In* dy,
                                                                               const Epilogue epilogue) {
  grid_dependency_wait();
  const auto item = thread_number<ITEMS + THREADS>();
  if (item >= ITEMS) return;
  const int column = item % VECTORS * V, s = item / VECTORS % S, first = item / (VECTORS * S) % RUNS * RUN;
  const int split = item / PER_SPLIT, last = i64(STRIPS) * (split + 1) / STRIP_SPLITS;
  float sums[R][RUN][V] = {};
#pragma unroll 1
  for (int number = i64(STRIPS) * split / STRIP_SPLITS; number < last; ++number) {
    const Strip strip(number);
    const In* top = dy + i64(strip.point(0)) * COLUMNS + column;
    Vector<In, V> gradients[STRIP];
#pragma unroll
    for (int i = 0; i < STRIP; ++i) gradients[i] = load_or_zero<V>(top + i64(i) * Q * COLUMNS, strip.has(i));
    for_each_tap_in_column(image, strip, s, column, first, [&](int r, const Inputs(&inputs)[STRIP]) {
#pragma unroll
      for (int i = 0; i < STRIP; ++i)
#pragma unroll
        for (int c = 0; c < RUN; ++c)
#pragma unroll
          for (int v = 0; v < V; ++v) sums[r][c][v] = fmaf(inputs[i].at[c][v], gradients[i][v], sums[r][c][v]);
    });
  }
#pragma unroll
  for (int r = 0; r < R; ++r)
#pragma unroll
    for (int c = 0; c < RUN; ++c) epilogue.write(split * ROWS + (r * S + s) * IN_GROUP + first + c, column, sums[r][c]);
}
