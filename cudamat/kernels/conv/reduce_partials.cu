// Adds up PARTIALS partial results of ROWS x COLUMNS, always in the same order. If there are none, the sum is zero.
// Each of GROUPS groups (blockIdx.y) takes a range of the partials and writes its own ROWS rows. A block is ACROSS
// threads of V columns each, by DOWN threads that split the partials. Constants: those above, and In.
#include "conv/output_position.cuh"

constexpr i64 ITEMS = i64(ROWS) * (COLUMNS / V);

extern "C" __global__ __launch_bounds__(ACROSS* DOWN) void reduce_partials(const In* partials,
                                                                           const Epilogue epilogue) {
  grid_dependency_wait();
  const int across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS;
  const auto item = Count<ITEMS + ACROSS>(blockIdx.x) * ACROSS + across;
  const int first = i64(PARTIALS) * blockIdx.y / GROUPS, last = i64(PARTIALS) * (blockIdx.y + 1) / GROUPS;
  float sums[V] = {};
  if (item < ITEMS) {
#pragma unroll 8
    for (int split = first + down; split < last; split += DOWN) {
      const auto loaded = load<V>(partials + (split * ITEMS + item) * V);
#pragma unroll
      for (int i = 0; i < V; ++i) sums[i] += loaded[i];
    }
  }
  if constexpr (DOWN > 1) {
    __shared__ float shared[V][DOWN * ACROSS];
#pragma unroll
    for (int half = DOWN / 2; half; half /= 2) {  // DOWN is a power of two. Each round writes its own slots.
      if (down >= half && down < 2 * half)
        for (int i = 0; i < V; ++i) shared[i][threadIdx.x] = sums[i];
      __syncthreads();
      if (down < half)
        for (int i = 0; i < V; ++i) sums[i] += shared[i][threadIdx.x + half * ACROSS];
    }
  }
  if (down || item >= ITEMS) return;
  const OutputPosition at = output_position(blockIdx.y * ROWS + item / (COLUMNS / V), item % (COLUMNS / V) * V);
  epilogue.write(at.pixel, at.channel, sums);
}
