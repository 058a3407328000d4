// What the two attention kernels share. Both stream over the keys in tiles, and keep a running maximum and sum for each
// query, as in FlashAttention, so that the scores never reach memory.
//
// Constants: In, HEADS, QUERIES and KEYS (of a sequence), DEPTH and V_DEPTH (the channels of a head, multiples of 8),
// SCORE_SCALE, BIASES and BIAS_PITCH, and the PITCH and the first channel, START, of each of Q, K and V.
#pragma once
#include "common/epilogue.cuh"

// Without a bias, a positive scale commutes with the maximum, so scores stay unscaled until their exponential.
constexpr bool SCALES_LATE = BIASES == 0 && SCORE_SCALE > 0;

// Locates one head of one sequence, and the block's tile of its queries.
template <int TILE_QUERIES> struct Head {
  static constexpr int TILES = ceil_div(QUERIES, TILE_QUERIES);
  const In *q, *k, *v;
  const float* bias;
  int first_query, first_pixel, first_channel;  // The last two are those of the head's output.

  Head(const In* queries, const In* keys, const In* values, const float* biases) {
    const u32 number = blockIdx.x / TILES, sequence = number / HEADS, head = number % HEADS;
    q = queries + i64(sequence) * QUERIES * Q_PITCH + Q_START + head * DEPTH;
    k = keys + i64(sequence) * KEYS * K_PITCH + K_START + head * DEPTH;
    v = values + i64(sequence) * KEYS * V_PITCH + V_START + head * V_DEPTH;
    bias = biases + i64(number % larger(BIASES, 1)) * QUERIES * BIAS_PITCH;
    first_query = blockIdx.x % TILES * TILE_QUERIES, first_pixel = sequence * QUERIES, first_channel = head * V_DEPTH;
  }

  // Turns a dot product into a score. A key that does not exist gets no weight.
  float score(float dot, int query, int key, bool exists) const {
    if (!exists) return __uint_as_float(0xFF800000);
    if constexpr (BIASES > 0) return SCORE_SCALE * dot + bias[i64(smaller(query, QUERIES - 1)) * BIAS_PITCH + key];
    else return SCALES_LATE ? dot : SCORE_SCALE * dot;
  }
};

// Holds the softmax of one query's scores so far. LANES neighboring threads each see a part of every tile.
template <int LANES> struct RunningSoftmax {
  float maximum = -MAX_FLOAT, sum = 0;

  // Takes this thread's largest score in a new tile, and returns the factor by which all earlier weights shrink.
  float advance(float largest) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
    largest = fmaxf(largest, maximum);
    const float factor = exponential(maximum - largest);
    maximum = largest, sum *= factor;
    return factor;
  }

  float weight(float score) {
    const float value = exponential(score - maximum);
    sum += value;
    return value;
  }

  // Returns the factor that makes the weights sum to 1.
  float normalizer() {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return 1 / sum;
  }

  static float exponential(float x) {
    constexpr float FACTOR = SCALES_LATE ? SCORE_SCALE : 1;
    return sizeof(In) == 4 ? expf(FACTOR * x) : ApproximateMath::exp2(FACTOR * LOG2_E * x);
  }
};
