// Normalizes the channels of each pixel, y = scale * z + shift, or computes one of its gradients. KIND selects z:
//
//   LAYER_NORM  (x - mean) / sqrt(variance + EPSILON)
//   RMS_NORM    x / sqrt(mean(x^2) + EPSILON)
//   UNIT_NORM   x / max(sqrt(sum(x^2)), EPSILON), which has no scale and no shift
//
// Other constants: PASS, INPUT_PIXELS, In, Gradient, PIXELS, V and those of rows.cuh.
#include "common/epilogue.cuh"
#include "common/rows.cuh"
#include "norm/statistics.h"

enum Pass { FORWARD, INPUT_GRADIENT, PARAMETER_GRADIENTS };  // As in convnet/ir/ops/layer_norm.py.

constexpr int ROUNDS = ceil_div(OUT_PITCH / V, ROW_THREADS);
constexpr bool IS_CACHED = ROUNDS <= 4, IS_AFFINE = KIND != UNIT_NORM;

// Calls visit(round, channel) for each of this thread's vectors.
template <class Visit> inline void for_each_vector(const Row& row, Visit visit) {
#pragma unroll 4
  for (int round = 0; round < ROUNDS; ++round)
    if (const int channel = (round * ROW_THREADS + row.lane) * V; channel < OUT_PITCH) visit(round, channel);
}

// Holds a thread's part of a pixel in registers. A pixel that is too wide for them is read again each time.
template <class T> struct Pixel {
  const T* data;
  Vector<T, V> cached[IS_CACHED ? ROUNDS : 1] = {};

  Pixel(const T* images, const Row& row) : data(images + i64(row.number) * OUT_PITCH) {
    if constexpr (IS_CACHED)
      for_each_vector(row, [&](int round, int channel) { cached[round] = load<V>(data + channel); });
  }
  Vector<T, V> at(int round, int channel) const { return IS_CACHED ? cached[round] : load<V>(data + channel); }
};

inline bool is_channel(int channel) { return OUT_CHANNELS == OUT_PITCH || channel < OUT_CHANNELS; }

inline float sum_over_row(float sum) {
  return Row::reduce(sum, [](float a, float b) { return a + b; });
}

inline Vector<float, V> load_parameters(const float* parameters, int channel) {
  return IS_AFFINE ? load<V>(parameters + channel) : Vector<float, V>{};
}

// Writes y, and each pixel's statistics unless `saved` is null.
inline void forward(const In* x, const float* scale, const float* shift, NormStatistics* saved,
                    const Epilogue& epilogue) {
  const Row row;
  const Pixel<In> pixel(x, row);
  const auto sum_of = [&](auto term) {
    float sum = 0;
    for_each_vector(row, [&](int round, int channel) {
      const auto inputs = pixel.at(round, channel);
#pragma unroll
      for (int i = 0; i < V; ++i) sum += is_channel(channel + i) ? term(inputs[i]) : 0;
    });
    return sum_over_row(sum);
  };
  const auto own = pixel_statistics(KIND, OUT_CHANNELS, EPSILON, widen(pixel.data[0]), sum_of);
  if (!row.exists) return;
  if (saved && row.lane == 0) saved[row.number] = own;
  for_each_vector(row, [&](int round, int channel) {
    const auto inputs = pixel.at(round, channel);
    const auto scales = load_parameters(scale, channel), shifts = load_parameters(shift, channel);
    float values[V];
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = (IS_AFFINE ? scales[i] : 1) * own.normalized(inputs[i]) + shifts[i];
    epilogue.write(row.number, channel, values);
  });
}

// Writes dx from dz = scale * dy. For LAYER_NORM, dx = (dz - mean(dz) - z * mean(dz * z)) / std.
inline void input_gradient(const In* x, const Gradient* dy, const float* scale, const NormStatistics* saved,
                           const Epilogue& epilogue) {
  const Row row;
  const Pixel<In> pixel(x, row);
  const Pixel<Gradient> gradient(dy, row);
  const NormStatistics own = saved[row.number];
  const auto fetch = [&](int round, int channel, float (&z)[V], float (&dz)[V]) {
    const auto inputs = pixel.at(round, channel);
    const auto gradients = gradient.at(round, channel);
    const auto scales = load_parameters(scale, channel);
#pragma unroll
    for (int i = 0; i < V; ++i) z[i] = own.normalized(inputs[i]), dz[i] = (IS_AFFINE ? scales[i] : 1) * gradients[i];
  };
  float z[V], dz[V], sum = 0, weighted_sum = 0;
  for_each_vector(row, [&](int round, int channel) {
    fetch(round, channel, z, dz);
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (is_channel(channel + i)) sum += dz[i], weighted_sum += dz[i] * z[i];
  });
  const float mean = KIND == LAYER_NORM ? sum_over_row(sum) / OUT_CHANNELS : 0;
  weighted_sum = sum_over_row(weighted_sum);
  if (!row.exists) return;
  for_each_vector(row, [&](int round, int channel) {
    fetch(round, channel, z, dz);
    float values[V];
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = own.input_gradient(z[i], dz[i], mean, weighted_sum);
    epilogue.write(row.number, channel, values);
  });
}

// Writes partial sums of dy * z to the output, and of dy to `shift_parts`. Both have PIXELS pixels, each of which sums
// every PIXELS-th input pixel. One thread owns each sum, so the order of its terms is fixed.
inline void parameter_gradients(const In* x, const Gradient* dy, const NormStatistics* saved, float* shift_parts,
                                const Epilogue& epilogue) {
  const Item<PIXELS, V> part;
  if (!part.exists) return;
  float scale_sums[V] = {}, shift_sums[V] = {};
#pragma unroll 4
  for (u32 pixel = part.pixel; pixel < INPUT_PIXELS; pixel += PIXELS) {
    const i64 at = i64(pixel) * OUT_PITCH + part.channel;
    const NormStatistics own = saved[pixel];
    const auto inputs = load<V>(x + at);
    const auto gradients = load<V>(dy + at);
#pragma unroll
    for (int i = 0; i < V; ++i)
      scale_sums[i] += gradients[i] * own.normalized(inputs[i]), shift_sums[i] += gradients[i];
  }
  epilogue.write(part.pixel, part.channel, scale_sums);
  store(shift_parts + i64(part.pixel) * OUT_PITCH + part.channel, shift_sums);
}

extern "C" __global__ __launch_bounds__(THREADS) void layer_norm(const In* x, const Gradient* dy, const float* scale,
                                                                 const float* shift, NormStatistics* saved,
                                                                 float* shift_parts, const Epilogue epilogue) {
  grid_dependency_wait();
  if constexpr (PASS == FORWARD) forward(x, scale, shift, saved, epilogue);
  else if constexpr (PASS == INPUT_GRADIENT) input_gradient(x, dy, scale, saved, epilogue);
  else parameter_gradients(x, dy, saved, shift_parts, epilogue);
}
