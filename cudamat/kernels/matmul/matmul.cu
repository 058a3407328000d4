// Multiplies pairs of matrices, M x DEPTH by DEPTH x OUT_CHANNELS. A block computes one tile of one result.
// In memory, a matrix has a row for each pixel. An operand is transposed first if TRANSPOSE_A or TRANSPOSE_B is set.
// Constants: A, B, A_PITCH, B_PITCH, M, DEPTH, TRANSPOSE_A and TRANSPOSE_B.
#include "common/epilogue.cuh"
#include "matmul/tile.cuh"

extern "C" __global__ __launch_bounds__(TILE_THREADS) void matmul(const A* a, const B* b, const Epilogue epilogue) {
  grid_dependency_wait();
  constexpr int ACROSS = ceil_div(OUT_PITCH, TILE), DOWN = ceil_div(M, TILE);
  const int matrix = blockIdx.x / ACROSS / DOWN, top = blockIdx.x / ACROSS % DOWN * TILE,
            left = blockIdx.x % ACROSS * TILE;
  a += i64(matrix) * (TRANSPOSE_A ? DEPTH : M) * A_PITCH;
  b += i64(matrix) * (TRANSPOSE_B ? OUT_CHANNELS : DEPTH) * B_PITCH;

  float sums[4][4] = {};
  multiply_tile<DEPTH, !TRANSPOSE_A, TRANSPOSE_B>(
      sums,
      [&](int row, int step) {
        row += top;
        return row < M ? widen(a[TRANSPOSE_A ? step * A_PITCH + row : row * A_PITCH + step]) : 0.f;
      },
      [&](int column, int step) {
        column += left;
        return column < OUT_CHANNELS ? widen(b[TRANSPOSE_B ? column * B_PITCH + step : step * B_PITCH + column]) : 0.f;
      });

  const int row = top + tile_row(), column = left + tile_column();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (row + i < M && column < OUT_PITCH) epilogue.write(matrix * M + row + i, column, sums[i]);
}
