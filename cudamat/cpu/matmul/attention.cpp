// Attention, for a few queries of one head at a time, so that their scores stay in the cache. The constants are those
// of kernels/matmul/attention.cuh.
#include "common/registry.hpp"
#include "common/vector_math.hpp"
#include "common/vectors.hpp"
#include "matmul/packed_matrix.hpp"

// Overwrites dot products with the softmax of their scores. `bias` may be null.
static void to_weights(float* row, i64 length, float scale, const float* bias) {
  float maximum = -MAX_FLOAT;
  if (bias)
    for (i64 i = 0; i < length; ++i) row[i] = scale * row[i] + bias[i];
  else
    for (i64 i = 0; i < length; ++i) row[i] *= scale;
#pragma omp simd reduction(max : maximum)
  for (i64 i = 0; i < length; ++i) maximum = larger(maximum, row[i]);
#pragma omp simd
  for (i64 i = 0; i < length; ++i) row[i] = VectorMath::narrow_exp(row[i] - maximum);
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (i64 i = 0; i < length; ++i) sum += row[i];
  for (i64 i = 0; i < length; ++i) row[i] *= 1 / sum;
}

static void attention(const Constants& constants, const Output& out, const float* q, const float* k, const float* v,
                      const float* bias) {
  const auto number = [&](const char* name) { return i64(constants.at(name)); };
  const i64 heads = number("HEADS"), queries = number("QUERIES"), keys = number("KEYS"), biases = number("BIASES");
  const i64 depth = number("DEPTH"), v_depth = number("V_DEPTH");
  const MatrixView all_q{q + number("Q_START"), number("Q_PITCH")}, all_v{v + number("V_START"), number("V_PITCH")};
  const MatrixView all_k{k + number("K_START"), number("K_PITCH"), true};
  const float scale = constants.at("SCORE_SCALE");
  const i64 rows = PackedMatrix::MAX_ROWS, tiles = ceil_div(queries, rows);

  parallel_for(out.pixels() / queries * heads * tiles, rows * keys * (depth / 8 + 8), [&](i64 first, i64 last) {
    const FlushDenormals flush;
    PackedMatrix own_k(depth, keys), own_v(keys, v_depth);
    float* weights = scratch(rows * keys);
    for (i64 task = first; task < last; ++task) {
      const i64 matrix = task / tiles, sequence = matrix / heads, head = matrix % heads;
      const i64 top = task % tiles * rows, count = smaller(rows, queries - top), pixel = sequence * queries + top;
      if (task == first || !top) {
        own_k.pack(all_k.from(head * depth, sequence * keys));
        own_v.pack(all_v.from(sequence * keys, head * v_depth));
      }
      own_k.multiply(all_q.from(pixel, head * depth), count, weights, keys);
      const float* own_bias = bias ? bias + (matrix % biases * queries + top) * keys : bias;
      vectorized([=] {
        for (i64 i = 0; i < count; ++i) to_weights(weights + i * keys, keys, scale, bias ? own_bias + i * keys : bias);
      });
      const i64 start = pixel * out.channels + head * v_depth;
      own_v.multiply({weights, keys}, count, out.data + start, out.channels);
      for (i64 i = 0; i < count; ++i) out.finish(start + i * out.channels, v_depth);
    }
  });
}
REGISTER_LOOP(attention);
