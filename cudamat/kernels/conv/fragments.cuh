// Writes tensor-core accumulators. `mma` and `wgmma` use the same layout: in each 16 x 8 fragment, lane l holds columns
// 2(l % 4) and 2(l % 4) + 1 of rows l / 4 and l / 4 + 8.
#pragma once
#include "conv/implicit_gemm.cuh"

// Exchanges halves with the lane `distance` away. The lower lane gets both `first`s, and the upper lane both `second`s.
template <int N> inline void interleave(const float* first, const float* second, int distance, float* joined) {
  const bool upper = threadIdx.x & distance;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float received = __shfl_xor_sync(ALL_LANES, upper ? first[i] : second[i], distance);
    joined[i] = upper ? received : first[i], joined[N + i] = upper ? second[i] : received;
  }
}

// Writes a warp's 16 x WIDTH strip. Lanes first exchange values until each has a vector of adjacent columns.
// `gemm_column(c)` maps column c of the strip to a column of the GEMM, or to COLUMNS or more if there is none.
template <int WIDTH, class GemmColumn>
inline void write_strip(const Epilogue& epilogue, const float (&strip)[WIDTH / 2], int first_row, int split,
                        GemmColumn gemm_column) {
  constexpr int V = OUT_VECTOR, SPAN = 4 * V, SPANS = WIDTH / SPAN;  // Four lanes cover a span of one row.
  constexpr int BATCH = SPANS % 4 == 0 ? 4 : SPANS % 3 == 0 ? 3 : SPANS % 2 == 0 ? 2 : 1;
  static_assert(WIDTH % SPAN == 0);
  const int lane = threadIdx.x % 32, own_column = V == 8 ? lane % 4 * 8 : lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
  for (int batch = 0; batch < 2 * SPANS; batch += BATCH) {
    const int half = batch / SPANS, row = first_row + lane / 4 + 8 * half;
    OutputPosition at[BATCH];
    bool inside[BATCH];
    Epilogue::Operands<V> operands[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int column = gemm_column((batch % SPANS + i) * SPAN + own_column);
      inside[i] = row < ROWS && column < COLUMNS;
      at[i] = output_position(split * ROWS + row, column);
      if (inside[i]) operands[i] = epilogue.fetch<V>(at[i].pixel, at[i].channel);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const float* pairs = strip + (batch % SPANS + i) * SPAN / 2 + 2 * half;
      float values[V];
      if constexpr (V == 4) {
        interleave<2>(pairs, pairs + 4, 1, values);
      } else {
        float fours[2][4];
        interleave<2>(pairs, pairs + 4, 1, fours[0]);
        interleave<2>(pairs + 8, pairs + 12, 1, fours[1]);
        interleave<4>(fours[0], fours[1], 2, values);
      }
      if (inside[i]) epilogue.write(at[i].pixel, at[i].channel, values, operands[i]);
    }
  }
}
