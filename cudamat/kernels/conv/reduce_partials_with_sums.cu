// Adds up PARTIALS float32 partial results of ROWS x COLUMNS in order, as reduce_partials.cu does, and takes the
// result's channel sums. A row is a pixel. Constants: those above, ACROSS, DOWN and V.
#include "norm/channel_sums.cuh"

extern "C" __global__ __launch_bounds__(ACROSS* DOWN) void reduce_partials_with_sums(const float* partials,
                                                                                     const Epilogue epilogue,
                                                                                     const ChannelSums sums) {
  grid_dependency_wait();
  SummingThread<ACROSS, DOWN, V, COLUMNS> own;
  for (u32 row = blockIdx.x * DOWN + own.down; row < ROWS && own.channel < COLUMNS; row += gridDim.x * DOWN) {
    const auto operands = epilogue.fetch<V>(row, own.channel);
    const auto paired = sums.fetch<V>(row, own.channel);
    float total[V] = {};
#pragma unroll 8
    for (int split = 0; split < PARTIALS; ++split) {
      const auto loaded = load<V>(partials + (i64(split) * ROWS + row) * COLUMNS + own.channel);
#pragma unroll
      for (int i = 0; i < V; ++i) total[i] += loaded[i];
    }
    ChannelSums::add(own.sums, epilogue.write(row, own.channel, total, operands), paired);
  }
  own.finish(sums.partials);
}
