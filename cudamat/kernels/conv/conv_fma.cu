// Convolution by plain multiply-adds: true float32, and any type that the GPU's tensor cores do not take. The block's
// threads form a 16 x 16 grid, and each owns 4 x 4 pieces of the tile.
#include "conv/pipeline.cuh"

static_assert(THREADS == 256 && BM % 64 == 0 && BN % 64 == 0);
constexpr int ROW_PIECES = BM / 64, COLUMN_PIECES = BN / 64;

// Loads four rows or columns, `step` apart, at four consecutive depths. A transposed panel needs a step of 1.
template <class Source>
inline void load_piece(const Source& panel, int first, int step, int depth, float (&piece)[4][4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto loaded = load<4>(Source::TRANSPOSED ? panel.at(first, depth + i) : panel.at(first + i * step, depth));
#pragma unroll
    for (int j = 0; j < 4; ++j) (Source::TRANSPOSED ? piece[j][i] : piece[i][j]) = loaded[j];
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void conv_fma(const Operands operands, const Epilogue epilogue) {
  const BlockTile tile(blockIdx.x);
  // Eight adjacent lanes have the same columns, and read their rows from different banks.
  const int down = threadIdx.x % 8 + threadIdx.x / 32 % 2 * 8, across = threadIdx.x / 8 % 4 + threadIdx.x / 64 * 4;
  constexpr int ROW_STEP = A_TRANSPOSED ? 1 : 16;
  const int row = A_TRANSPOSED ? 4 * down : down, column = 4 * across;
  float sums[ROW_PIECES * 4][COLUMN_PIECES][4] = {};
  for_each_stage(operands, tile, [&](const Stage& stage) {
#pragma unroll
    for (int depth = 0; depth < BK; depth += 4) {
      float a[ROW_PIECES][4][4];
#pragma unroll
      for (int i = 0; i < ROW_PIECES; ++i) load_piece(stage.a, row + 64 * i, ROW_STEP, depth, a[i]);
#pragma unroll
      for (int piece = 0; piece < COLUMN_PIECES; ++piece) {
        float b[4][4];
        load_piece(stage.b, column + 64 * piece, 1, depth, b);
#pragma unroll
        for (int k = 0; k < 4; ++k)
#pragma unroll
          for (int i = 0; i < ROW_PIECES * 4; ++i)
#pragma unroll
            for (int j = 0; j < 4; ++j) sums[i][piece][j] = fmaf(a[i / 4][i % 4][k], b[j][k], sums[i][piece][j]);
      }
    }
  });
#pragma unroll
  for (int i = 0; i < ROW_PIECES * 4; ++i)
#pragma unroll
    for (int piece = 0; piece < COLUMN_PIECES; ++piece) {
      const int own_row = tile.row + row + i / 4 * 64 + i % 4 * ROW_STEP,
                own_column = tile.column + column + 64 * piece;
      const OutputPosition at = output_position(tile.split * ROWS + own_row, own_column);
      if (own_row < ROWS && own_column < COLUMNS) epilogue.write(at.pixel, at.channel, sums[i][piece]);
    }
}
