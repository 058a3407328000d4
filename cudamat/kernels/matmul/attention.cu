// Attention by multiply-adds, for true float32 and for heads of any width. blockIdx.y selects a tile of V's channels.
#include "matmul/attention.cuh"
#include "matmul/tile.cuh"

extern "C" __global__ __launch_bounds__(TILE_THREADS) void attention(const In* q, const In* k, const In* v,
                                                                     const float* bias, const Epilogue epilogue) {
  grid_dependency_wait();
  __shared__ float weights[TILE][TILE + 1];
  const Head<TILE> head(q, k, v, bias);
  const int query = head.first_query + tile_row(), left = blockIdx.y * TILE;
  RunningSoftmax<16> softmax[4];
  float sums[4][4] = {};

  for (int first_key = 0; first_key < KEYS; first_key += TILE) {
    float scores[4][4] = {};
    multiply_tile<DEPTH, true, true>(
        scores,
        [&](int row, int step) { return widen(head.q[smaller(head.first_query + row, QUERIES - 1) * Q_PITCH + step]); },
        [&](int key, int step) { return widen(head.k[smaller(first_key + key, KEYS - 1) * K_PITCH + step]); });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float largest = -MAX_FLOAT;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int key = first_key + tile_column() + j;
        scores[i][j] = head.score(scores[i][j], query + i, key, key < KEYS);
        largest = fmaxf(largest, scores[i][j]);
      }
      const float factor = softmax[i].advance(largest);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        weights[tile_row() + i][tile_column() + j] = softmax[i].weight(scores[i][j]);
        sums[i][j] *= factor;
      }
    }
    multiply_tile<TILE, true, false>(
        sums, [&](int row, int key) { return weights[row][key]; },
        [&](int column, int key) {
          key += first_key, column += left;
          return key < KEYS && column < V_DEPTH ? widen(head.v[key * V_PITCH + column]) : 0.f;
        });
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float normalizer = softmax[i].normalizer();
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[i][j] *= normalizer;
    if (query + i < QUERIES && left + tile_column() < V_DEPTH)
      epilogue.write(head.first_pixel + query + i, head.first_channel + left + tile_column(), sums[i]);
  }
}
