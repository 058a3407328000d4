// The forward pass, or one phase of the input gradient, of a convolution in narrow groups. A thread computes V outputs
// of one strip.
#include "conv/narrow_groups.cuh"

constexpr i64 ITEMS = i64(STRIPS) * VECTORS;
constexpr int UNROLL_FACTOR = R * S * RUN <= (SCATTER ? 4 : 9) ? S : 1;  // More would spill registers.

extern "C" __global__ __launch_bounds__(THREADS, 2) void narrow_groups(const In* image, const In* filters,
                                                                       const Epilogue epilogue) {
  grid_dependency_wait();
  const auto item = thread_number<ITEMS + THREADS>();
  if (item >= ITEMS) return;
  const Strip strip(item / VECTORS);
  const u32 column = item % VECTORS * V;
  float sums[STRIP][V] = {};
#pragma unroll 1
  for (int first = 0; first < IN_GROUP; first += RUN)
#pragma unroll UNROLL_FACTOR
    for (int s = 0; s < S; ++s)
      for_each_tap_in_column(image, strip, s, column, first, [&](int r, const Inputs(&inputs)[STRIP]) {
        const int tap = FIRST_TAP + r * TAP_STEP_Y + s * TAP_STEP_X;
#pragma unroll
        for (int c = 0; c < RUN; ++c) {
          const auto weights = load<V>(filters + (i64(tap) * IN_GROUP + first + c) * COLUMNS + column);
#pragma unroll
          for (int i = 0; i < STRIP; ++i)
#pragma unroll
            for (int v = 0; v < V; ++v) sums[i][v] = fmaf(inputs[i].at[c][v], weights[v], sums[i][v]);
        }
      });
  int pixels[STRIP];
  Epilogue::Operands<V> operands[STRIP];
#pragma unroll
  for (int i = 0; i < STRIP; ++i) {
    pixels[i] = output_position(strip.point(i), column).pixel;
    if (strip.has(i)) operands[i] = epilogue.fetch<V>(pixels[i], column);
  }
#pragma unroll
  for (int i = 0; i < STRIP; ++i)
    if (strip.has(i)) epilogue.write(pixels[i], column, sums[i], operands[i]);
}
