// Writes tensor-core accumulators. `mma` and `wgmma` use the same layout: in each 16 x 8 fragment, lane l holds columns
// 2(l % 4) and 2(l % 4) + 1 of rows l / 4 and l / 4 + 8.
#pragma once
#include "conv/implicit_gemm.cuh"
#include "norm/channel_sums.cuh"

// A lane has OUT_VECTOR adjacent columns of each span, which four lanes cover. They start at this one.
constexpr int SPAN = 4 * OUT_VECTOR;
inline int own_column() {
  return OUT_VECTOR == 8 ? threadIdx.x % 4 * 8 : threadIdx.x % 2 * 8 + threadIdx.x % 4 / 2 * 4;
}

// Writes a warp's 16 x WIDTH strip. Lanes first exchange values until each has a vector of adjacent columns.
// `gemm_column(c)` maps column c of the strip to a column of the GEMM, or to COLUMNS or more if there is none. The
// lane's channel sums of each span are added to `own_sums`, if given.
template <int WIDTH, class GemmColumn>
inline void write_strip(const Epilogue& epilogue, const float (&strip)[WIDTH / 2], int first_row, int split,
                        GemmColumn gemm_column, const ChannelSums& sums = {},
                        float (*own_sums)[2 * OUT_VECTOR] = nullptr) {
  constexpr int V = OUT_VECTOR, SPANS = WIDTH / SPAN;
  constexpr int BATCH = SPANS % 4 == 0 ? 4 : SPANS % 3 == 0 ? 3 : SPANS % 2 == 0 ? 2 : 1;
  static_assert(WIDTH % SPAN == 0);
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int batch = 0; batch < 2 * SPANS; batch += BATCH) {
    const int half = batch / SPANS, row = first_row + lane / 4 + 8 * half;
    OutputPosition at[BATCH];
    bool inside[BATCH];
    Epilogue::Operands<V> operands[BATCH] = {};
    Vector<Out, V> paired[BATCH] = {};
    Epilogue::Coefficients<V> uniform[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int column = gemm_column((batch % SPANS + i) * SPAN + own_column());
      inside[i] = row < ROWS && column < COLUMNS;
      at[i] = output_position(split * ROWS + row, column);
      if (!inside[i]) continue;
      operands[i] = epilogue.fetch<V>(at[i].pixel, at[i].channel), uniform[i] = epilogue.uniform<V>(at[i].channel);
      if (own_sums) paired[i] = sums.fetch<V>(at[i].pixel, at[i].channel);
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
      const auto written = epilogue.write(at[i].pixel, at[i].channel, values, operands[i], uniform[i], inside[i]);
      if (own_sums) ChannelSums::add(own_sums[batch % SPANS + i], written, operands[i], paired[i]);
    }
  }
}
