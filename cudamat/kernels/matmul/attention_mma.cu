// Attention on tensor cores, for 16-bit types and heads of up to 128 channels. Each of four warps owns 16 queries, and
// keeps them, their scores and their sums in registers. V loads during Q K^T, and the next K during the product with V.
#include "common/async_copy.cuh"
#include "common/mma.cuh"
#include "matmul/attention.cuh"

constexpr int TILE = 64, THREADS = 128, KEY_STEPS = TILE / 16;
constexpr int STEPS = ceil_div(DEPTH, 16), V_STEPS = ceil_div(V_DEPTH, 16);

// Holds TILE tokens. Eight spare channels spread a fragment's lines over all banks.
template <int CHANNELS> struct alignas(16) Tokens {
  static constexpr int WIDTH = ceil_div(CHANNELS, 16) * 16;
  In values[TILE][WIDTH + 8];

  // Starts to copy the tokens from `first` on. What lies beyond `count` tokens, or beyond the head, becomes zero.
  void copy(const In* source, int pitch, int first, int count) {
#pragma unroll
    for (int at = 0; at < TILE * WIDTH / 8; at += THREADS) {
      const int token = (at + threadIdx.x) / (WIDTH / 8), channel = (at + threadIdx.x) % (WIDTH / 8) * 8;
      const bool exists = first + token < count && channel < CHANNELS;
      cp_async<8>(&values[token][channel], source, {i64(first + token) * pitch + channel, exists});
    }
    cp_async_commit();
  }

  // Loads 16 tokens by 16 channels, as an operand whose depth is the channels or, if TRANSPOSED, the tokens.
  template <bool TRANSPOSED> void load(int tokens, int channels, u32 (&fragment)[4]) const {
    const int lane = threadIdx.x % 32, half = lane / 8 % 2 * 8, other_half = lane / 16 * 8;
    const int token = 16 * tokens + lane % 8 + (TRANSPOSED ? other_half : half);
    load_matrices<TRANSPOSED>(shared_address(&values[token][16 * channels + (TRANSPOSED ? half : other_half)]),
                              fragment);
  }
};

inline void finish_copies() {
  cp_async_wait<0>();
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_mma(const In* q, const In* k, const In* v, const float* bias, const Epilogue epilogue) {
  grid_dependency_wait();
  __shared__ Tokens<DEPTH> keys;
  __shared__ Tokens<V_DEPTH> values;
  const Head<TILE> head(q, k, v, bias);
  // Of a 16 x 16 tile, a thread's value i lies in its row i / 2 % 2, and in its column i / 4 * 8 + i % 2.
  const int warp = threadIdx.x / 32, query = head.first_query + 16 * warp + threadIdx.x % 32 / 4;
  const int column = threadIdx.x % 4 * 2;
  const bool has_queries = head.first_query + 16 * warp < QUERIES;

  u32 queries[STEPS][4];
  keys.copy(head.q, Q_PITCH, head.first_query, QUERIES);
  finish_copies();
#pragma unroll
  for (int step = 0; step < STEPS; ++step) keys.load<false>(warp, step, queries[step]);
  __syncthreads();
  keys.copy(head.k, K_PITCH, 0, KEYS);

  RunningSoftmax<4> softmax[2];
  float sums[V_STEPS][8] = {};
  for (int first_key = 0; first_key < KEYS; first_key += TILE) {
    const auto is_used = [&](int part) { return has_queries && first_key + 16 * part < KEYS; };
    float scores[KEY_STEPS][8] = {};
    finish_copies();
    values.copy(head.v, V_PITCH, first_key, KEYS);
#pragma unroll
    for (int part = 0; part < KEY_STEPS; ++part)
      if (is_used(part)) {
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
          u32 fragment[4];
          keys.load<false>(part, step, fragment);
          multiply_fragments(scores[part], queries[step], fragment);
        }
      }
    finish_copies();
    if (first_key + TILE < KEYS) keys.copy(head.k, K_PITCH, first_key + TILE, KEYS);
    if (!has_queries) continue;

    float largest[2] = {-MAX_FLOAT, -MAX_FLOAT};
#pragma unroll
    for (int i = 0; i < 8 * KEY_STEPS; ++i) {
      float& score = scores[i / 8][i % 8];
      score = head.score(score, query + i / 2 % 2 * 8, first_key + i / 4 * 8 + column + i % 2);
      largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], score);
    }
    const float factors[2] = {softmax[0].advance(largest[0]), softmax[1].advance(largest[1])};
#pragma unroll
    for (int i = 0; i < 8 * V_STEPS; ++i) sums[i / 8][i % 8] *= factors[i / 2 % 2];
#pragma unroll
    for (int part = 0; part < KEY_STEPS; ++part)
      if (is_used(part)) {
        u32 weights[4], fragment[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float first = softmax[i % 2].weight(scores[part][2 * i]);
          weights[i] = narrow_pair<In>(first, softmax[i % 2].weight(scores[part][2 * i + 1]));
        }
#pragma unroll
        for (int step = 0; step < V_STEPS; ++step) {
          values.load<true>(part, step, fragment);
          multiply_fragments(sums[step], weights, fragment);
        }
      }
  }
  if (!has_queries) return;

  // Two neighboring threads swap halves, so that each has four consecutive channels of one query.
  const float upper = softmax[0].normalizer(), lower = softmax[1].normalizer();
  const bool is_odd = threadIdx.x % 2;
#pragma unroll
  for (int octet = 0; octet < V_DEPTH / 8; ++octet) {
    float result[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float above = upper * sums[octet / 2][octet % 2 * 4 + i],
                  below = lower * sums[octet / 2][octet % 2 * 4 + 2 + i];
      const float received = __shfl_xor_sync(ALL_LANES, is_odd ? above : below, 1);
      result[i] = is_odd ? received : above, result[2 + i] = is_odd ? below : received;
    }
    if (query + 8 * is_odd < QUERIES)
      epilogue.write(head.first_pixel + query + 8 * is_odd, head.first_channel + 8 * octet + column / 4 * 4, result);
  }
}
