// Writes a block's partial sums for batch norm as one row of `partials`, laid out as [channel][2].
#pragma once

// Adds up the DOWN lines of `shared`, each of which holds the sums of WIDTH channels starting at `first`.
template <int DOWN, int WIDTH, int PITCH>
inline void write_partial_sums(float* partials, int split, int first, const float* shared, int thread, int threads) {
  for (int i = thread; i < 2 * WIDTH; i += threads) {
    float total = 0;
#pragma unroll 16
    for (int line = 0; line < DOWN; ++line) total += shared[line * 2 * WIDTH + i];
    if (2 * first + i < 2 * PITCH) partials[(i64(split) * PITCH + first) * 2 + i] = total;
  }
}

// Adds up the sums of the lanes that hold the same columns of a tensor core's result, and stores them for the block:
// those of the first span at `to`, and each further one four vectors later.
template <int SPANS, int LENGTH> inline void share_fragment_sums(float (&sums)[SPANS][LENGTH], float* to) {
#pragma unroll
  for (int span = 0; span < SPANS; ++span) {
#pragma unroll
    for (int i = 0; i < LENGTH; ++i)
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        sums[span][i] += __shfl_xor_sync(ALL_LANES, sums[span][i], distance);
    if (threadIdx.x % 32 < 4) store(to + 4 * span * LENGTH, sums[span]);
  }
  __syncthreads();
}

// One thread's sums, in a block of ACROSS threads of V channels each by DOWN threads. blockIdx.x selects the row of
// `partials`, and blockIdx.y the channels.
template <int ACROSS, int DOWN, int V, int PITCH> struct SummingThread {
  const int down = threadIdx.x / ACROSS, channel = (blockIdx.y * ACROSS + threadIdx.x % ACROSS) * V;
  float sums[2 * V] = {};

  void finish(float* partials) const {
    __shared__ __align__(16) float shared[DOWN * ACROSS * 2 * V];
    store(shared + threadIdx.x * 2 * V, sums);
    __syncthreads();
    write_partial_sums<DOWN, ACROSS * V, PITCH>(partials, blockIdx.x, blockIdx.y * ACROSS * V, shared, threadIdx.x,
                                                ACROSS * DOWN);
  }
};
