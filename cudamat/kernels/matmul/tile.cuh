// Multiplies a TILE x TILE tile by multiply-adds, in a block of TILE_THREADS threads that each own 4 x 4 of its sums.
#pragma once

constexpr int TILE = 64, TILE_THREADS = 256, TILE_DEPTH = 16;

// These give the first of this thread's rows and columns. The threads of a row are half of a warp.
inline int tile_row() { return threadIdx.x / 16 * 4; }
inline int tile_column() { return threadIdx.x % 16 * 4; }

using Panel = float[TILE_DEPTH][TILE + 4];

// Fills a panel with element(line, step). Consecutive threads read along the axis that is contiguous in memory.
template <int DEPTH, bool DEPTH_IS_CONTIGUOUS, class Element>
inline void stage(Panel& panel, int first, Element element) {
#pragma unroll
  for (int at = 0; at < TILE * TILE_DEPTH; at += TILE_THREADS) {
    const int number = at + threadIdx.x;
    const int line = DEPTH_IS_CONTIGUOUS ? number / TILE_DEPTH : number % TILE;
    const int step = DEPTH_IS_CONTIGUOUS ? number % TILE_DEPTH : number / TILE;
    panel[step][line] = first + step < DEPTH ? element(line, first + step) : 0.f;
  }
}

// Adds a(row, step) * b(column, step) to `sums`, over DEPTH steps. It passes a barrier before it calls either.
template <int DEPTH, bool A_DEPTH_IS_CONTIGUOUS, bool B_DEPTH_IS_CONTIGUOUS, class A, class B>
inline void multiply_tile(float (&sums)[4][4], A a, B b) {
  __shared__ __align__(16) Panel of_a, of_b;
  for (int first = 0; first < DEPTH; first += TILE_DEPTH) {
    __syncthreads();
    stage<DEPTH, A_DEPTH_IS_CONTIGUOUS>(of_a, first, a);
    stage<DEPTH, B_DEPTH_IS_CONTIGUOUS>(of_b, first, b);
    __syncthreads();
#pragma unroll
    for (int step = 0; step < TILE_DEPTH; ++step) {
      const auto rows = load<4>(&of_a[step][tile_row()]), columns = load<4>(&of_b[step][tile_column()]);
#pragma unroll
      for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += rows[i / 4] * columns[i % 4];
    }
  }
}
