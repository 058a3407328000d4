// Attention on tensor cores, for 16-bit types and heads of up to 128 channels. Each of WARPS warps owns STRIPS strips
// of 16 queries, and keeps them, their scores and their sums in registers. A TILE of keys and values loads while the
// previous one is in use.
#include "common/async_copy.cuh"
#include "common/mma.cuh"
#include "matmul/attention.cuh"

constexpr int THREADS = 32 * WARPS, STEPS = ceil_div(DEPTH, 16), V_STEPS = ceil_div(V_DEPTH, 16);
using OwnHead = Head<16 * STRIPS * WARPS>;

// Holds TILE tokens. Eight spare channels spread a fragment's lines over all banks.
template <int CHANNELS, int PITCH> struct alignas(16) Tokens {
  static constexpr int WIDTH = ceil_div(CHANNELS, 16) * 16, ACROSS = WIDTH / 8, DOWN = THREADS / ACROSS;
  In values[TILE][WIDTH + 8];

  // Starts to copy the tokens from `first` on. What lies beyond the sequence, or beyond the head, becomes zero.
  void copy(const In* source, int first) {
    const int channel = threadIdx.x % ACROSS * 8, own = threadIdx.x / ACROSS;
    if (THREADS % ACROSS && own >= DOWN) return;
#pragma unroll
    for (int token = 0; token < TILE; token += DOWN)
      if (token + DOWN <= TILE || token + own < TILE)
        cp_async<8>(&values[token + own][channel], source,
                    {i64(first + own + token) * PITCH + channel, first + own + token < KEYS && channel < CHANNELS});
  }

  // Loads 16 tokens by 16 channels, as an operand whose depth is the channels or, if TRANSPOSED, the tokens.
  template <bool TRANSPOSED> void load(int tokens, int channels, u32 (&fragment)[4]) const {
    const int lane = threadIdx.x % 32, half = lane / 8 % 2 * 8, other_half = lane / 16 * 8;
    const In* own = &values[lane % 8 + (TRANSPOSED ? half : other_half)][TRANSPOSED ? other_half : half];
    load_matrices<TRANSPOSED>(shared_address(own) + 32 * (tokens * (WIDTH + 8) + channels), fragment);
  }
};

struct Stage {
  Tokens<DEPTH, K_PITCH> keys;
  Tokens<V_DEPTH, V_PITCH> values;

  void copy(const OwnHead& head, int first) {
    keys.copy(head.k, first), values.copy(head.v, first);
    cp_async_commit();
  }
};

// A warp's queries. Of a 16 x 16 tile, a thread's value i lies in its row i / 2 % 2 and its column i / 4 * 8 + i % 2.
struct Queries {
  const int first, column = threadIdx.x % 4 * 2;
  u32 fragments[STRIPS][STEPS][4];
  float sums[STRIPS][V_STEPS][8] = {};
  RunningSoftmax<4> softmax[STRIPS][2];

  int query(int strip, int row) const { return first + 16 * strip + 8 * row + threadIdx.x % 32 / 4; }

  explicit Queries(const OwnHead& head) : first(head.first_query + threadIdx.x / 32 * 16 * STRIPS) {
#pragma unroll
    for (int i = 0; i < STRIPS * STEPS * 4; ++i) {
      const int strip = i / (4 * STEPS), octet = i / 2 % (2 * STEPS);
      const In* own = head.q + i64(smaller(query(strip, i % 2), QUERIES - 1)) * Q_PITCH + 8 * octet + column;
      fragments[strip][octet / 2][i % 4] = 8 * octet < DEPTH ? load<2>(own).word[0] : 0;
    }
  }

  // Takes in the first COUNT keys of a stage.
  template <int COUNT> void attend(const OwnHead& head, const Stage& stage, int first_key) {
    constexpr int PARTS = ceil_div(COUNT, 16);
    float scores[STRIPS][PARTS][8] = {};
    u32 fragment[4];
#pragma unroll
    for (int i = 0; i < STEPS * PARTS; ++i) {
      stage.keys.load<false>(i % PARTS, i / PARTS, fragment);
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip)
        multiply_fragments(scores[strip][i % PARTS], fragments[strip][i / PARTS], fragment);
    }
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      float largest[2] = {-MAX_FLOAT, -MAX_FLOAT};
#pragma unroll
      for (int i = 0; i < 8 * PARTS; ++i) {
        float& score = scores[strip][i / 8][i % 8];
        const int key = i / 4 * 8 + column + i % 2;
        score = head.score(score, query(strip, i / 2 % 2), first_key + key, COUNT % 16 == 0 || key < COUNT);
        largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], score);
      }
      const float factors[2] = {softmax[strip][0].advance(largest[0]), softmax[strip][1].advance(largest[1])};
#pragma unroll
      for (int i = 0; i < 8 * V_STEPS; ++i) sums[strip][i / 8][i % 8] *= factors[i / 2 % 2];
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      u32 weights[STRIPS][4];
#pragma unroll
      for (int i = 0; i < 4 * STRIPS; ++i) {
        const float* pair = &scores[i / 4][part][i % 4 * 2];
        const float low = softmax[i / 4][i % 2].weight(pair[0]);
        weights[i / 4][i % 4] = narrow_pair<In>(low, softmax[i / 4][i % 2].weight(pair[1]));
      }
#pragma unroll
      for (int step = 0; step < V_STEPS; ++step) {
        stage.values.load<true>(part, step, fragment);
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) multiply_fragments(sums[strip][step], weights[strip], fragment);
      }
    }
  }

  void write(const OwnHead& head, const Epilogue& epilogue) {
#pragma unroll
    for (int row = 0; row < 2 * STRIPS; ++row) {
      const float normalizer = softmax[row / 2][row % 2].normalizer();
#pragma unroll
      for (int step = 0; step < V_STEPS; ++step) {
        const float* pairs = sums[row / 2][step] + row % 2 * 2;
        float values[4];
        interleave<2>(pairs, pairs + 4, 1, values);
        for (float& value : values) value *= normalizer;
        const int own = query(row / 2, row % 2), channel = 16 * step + threadIdx.x % 2 * 8 + threadIdx.x % 4 / 2 * 4;
        if (own < QUERIES && channel < V_DEPTH)
          epilogue.write(head.first_pixel + own, head.first_channel + channel, values);
      }
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void attention_mma(const In* q, const In* k,
                                                                                     const In* v, const float* bias,
                                                                                     const Epilogue epilogue) {
  constexpr int WHOLE_TILES = KEYS / TILE;
  __shared__ Stage stages[2];
  grid_dependency_wait();
  const OwnHead head(q, k, v, bias);
  stages[0].copy(head, 0);
  Queries queries(head);
  const bool has_queries = queries.first < QUERIES;
#pragma unroll 1
  for (int tile = 0; tile < WHOLE_TILES; ++tile) {
    cp_async_wait<0>();
    __syncthreads();  // This stage is visible to all threads, and all have finished with the other.
    if ((tile + 1) * TILE < KEYS) stages[(tile + 1) % 2].copy(head, (tile + 1) * TILE);
    if (has_queries) queries.attend<TILE>(head, stages[tile % 2], tile * TILE);
  }
  if constexpr (KEYS % TILE > 0) {
    cp_async_wait<0>();
    __syncthreads();
    if (has_queries) queries.attend<larger(KEYS % TILE, 1)>(head, stages[WHOLE_TILES % 2], WHOLE_TILES * TILE);
  }
  if (has_queries) queries.write(head, epilogue);
}
