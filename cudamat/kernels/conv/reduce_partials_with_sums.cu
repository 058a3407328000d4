// Adds up PARTIALS partial results of ROWS x COLUMNS in order, as reduce_partials.cu does, and takes the result's
// channel sums. A row is a pixel. Constants: those above, In, ACROSS, DOWN and V.
#include "norm/channel_sums.cuh"

constexpr int BATCH = PARTIALS == 1 ? 4 : 1;  // A thread loads this many rows at once.

extern "C" __global__ __launch_bounds__(ACROSS* DOWN) void reduce_partials_with_sums(const In* partials,
                                                                                     const Epilogue epilogue,
                                                                                     const ChannelSums sums) {
  grid_dependency_wait();
  SummingThread<ACROSS, DOWN, V, COLUMNS> own;
  const auto uniform = epilogue.uniform<V>(smaller(own.channel, COLUMNS - V));
  const u32 step = gridDim.x * DOWN * BATCH;
  for (u32 first = blockIdx.x * DOWN * BATCH + own.down; first < ROWS && own.channel < COLUMNS; first += step) {
    const auto row = [&](int i) { return first + i * DOWN; };
    const auto partial = [&](int i, int split) {
      return load<V>(partials + (i64(split) * ROWS + row(i)) * COLUMNS + own.channel);
    };
    Epilogue::Operands<V> operands[BATCH];
    Vector<Out, V> paired[BATCH];
    Vector<In, V> firsts[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i && row(i) >= ROWS) continue;
      operands[i] = epilogue.fetch<V>(row(i), own.channel), paired[i] = sums.fetch<V>(row(i), own.channel);
      firsts[i] = partial(i, 0);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i && row(i) >= ROWS) continue;
      float total[V];
#pragma unroll
      for (int j = 0; j < V; ++j) total[j] = firsts[i][j];
#pragma unroll 8
      for (int split = 1; split < PARTIALS; ++split) {
        const auto loaded = partial(i, split);
#pragma unroll
        for (int j = 0; j < V; ++j) total[j] += loaded[j];
      }
      ChannelSums::add(own.sums, epilogue.write(row(i), own.channel, total, operands[i], uniform), operands[i],
                       paired[i]);
    }
  }
  own.finish(sums.partials);
}
