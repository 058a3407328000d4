// Computes y = softmax(x) or, with BACKWARD, dx = y * (dy - sum(y * dy)), for which `x` holds y. With IS_LOG, it
// computes log(softmax(x)) or dx = dy - softmax(x) * sum(dy). There `x` is the input, because the exponential of a
// rounded logarithm has few digits.
//
// A row is LENGTH pixels that lie STRIDE apart. With ACROSS_CHANNELS, one softmax spans all their channels. Without it,
// the row has V of their channels, each with a softmax of its own. Other constants: In, Gradient and those of rows.cuh.
#include "common/epilogue.cuh"
#include "common/rows.cuh"

constexpr int VECTORS = OUT_PITCH / V;
constexpr int ROW_VECTORS = ACROSS_CHANNELS ? VECTORS : 1, ROWS_PER_PIXEL = VECTORS / ROW_VECTORS;

// Infinite inputs count as the largest finite ones, so that x - max is never NaN unless x is.
inline float finite_value(float x) { return smaller(larger(x, -MAX_FLOAT), MAX_FLOAT); }

extern "C" __global__ __launch_bounds__(THREADS) void softmax(const In* x, const Gradient* dy,
                                                              const Epilogue epilogue) {
  grid_dependency_wait();
  const Row row;
  const u32 line = row.number / ROWS_PER_PIXEL, first_channel = row.number % ROWS_PER_PIXEL * V;
  const u32 first_pixel = line / STRIDE * (LENGTH * STRIDE) + line % STRIDE;

  const auto for_each_vector = [&](auto visit) {
    for (u32 item = row.lane; item < LENGTH * ROW_VECTORS; item += ROW_THREADS) {
      const int pixel = first_pixel + item / ROW_VECTORS * STRIDE, channel = first_channel + item % ROW_VECTORS * V;
      const i64 at = i64(pixel) * OUT_PITCH + channel;
      visit(pixel, channel, load<V>(x + at), BACKWARD ? load<V>(dy + at) : Vector<Gradient, V>{});
    }
  };
  // Sets totals[i] to the combination of term(i, x, dy) over the softmax to which a vector's element i belongs.
  const auto reduce = [&](float (&totals)[V], float identity, auto combine, auto term) {
#pragma unroll
    for (int i = 0; i < V; ++i) totals[i] = identity;
    for_each_vector([&](int, int channel, auto inputs, auto gradients) {
#pragma unroll
      for (int i = 0; i < V; ++i)
        if (channel + i < OUT_CHANNELS) totals[i] = combine(totals[i], term(i, inputs[i], gradients[i]));
    });
    if constexpr (ACROSS_CHANNELS) {
#pragma unroll
      for (int i = 1; i < V; ++i) totals[0] = combine(totals[0], totals[i]);
    }
#pragma unroll
    for (int i = 0; i < V; ++i) totals[i] = ACROSS_CHANNELS && i > 0 ? totals[0] : Row::reduce(totals[i], combine);
  };

  float maxima[V] = {}, sums[V] = {}, gradient_sums[V] = {};
  const auto add = [](float a, float b) { return a + b; };
  const auto shifted = [&](int i, float x) { return finite_value(x) - maxima[i]; };
  if constexpr (IS_LOG || !BACKWARD) {
    reduce(
        maxima, -MAX_FLOAT, [](float a, float b) { return larger(a, b); },
        [](int, float x, float) { return finite_value(x); });
    reduce(sums, 0, add, [&](int i, float x, float) { return expf(shifted(i, x)); });
  }
  if constexpr (BACKWARD) reduce(gradient_sums, 0, add, [](int, float x, float dy) { return IS_LOG ? dy : x * dy; });
  const auto result = [&](int i, float x, float dy) {
    const float probability = expf(shifted(i, x)) * (1 / sums[i]);
    if constexpr (BACKWARD) return IS_LOG ? dy - probability * gradient_sums[i] : x * (dy - gradient_sums[i]);
    else return IS_LOG ? shifted(i, x) - logf(sums[i]) : probability;
  };
  if (!row.exists) return;
  for_each_vector([&](int pixel, int channel, auto inputs, auto gradients) {
    float values[V];
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = result(i, inputs[i], gradients[i]);
    epilogue.write(pixel, channel, values);
  });
}
