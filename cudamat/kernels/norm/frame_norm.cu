// Applies the table of frame_norm.h. A thread keeps the coefficients of V channels of one frame, and takes every
// SLOTS-th of its pixels. Other constants: BACKWARD, FRAMES, FRAME_PIXELS, In and Gradient.
#include "common/epilogue.cuh"
#include "norm/frame_norm.h"

extern "C" __global__ __launch_bounds__(THREADS) void frame_norm(const In* x, const Gradient* dy, const float* table,
                                                                 const Epilogue epilogue) {
  grid_dependency_wait();
  constexpr int ROUNDS = ceil_div<i64>(FRAME_PIXELS, SLOTS);
  const Item<FRAMES * SLOTS, V> item;
  if (!item.exists) return;
  const u32 frame = item.pixel / SLOTS, slot = item.pixel % SLOTS;
  const auto exists = [&](int round) { return FRAME_PIXELS % SLOTS == 0 || slot + round * SLOTS < FRAME_PIXELS; };
  const auto pixel = [&](int round) { return frame * FRAME_PIXELS + slot + round * SLOTS; };

  // All loads come before the first store, which the compiler would not move them past.
  Vector<In, V> inputs[ROUNDS] = {};
  Vector<Gradient, V> gradients[ROUNDS] = {};
  Epilogue::Operands<V> operands[ROUNDS] = {};
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    if (!exists(round)) continue;
    const i64 at = i64(pixel(round)) * OUT_PITCH + item.channel;
    inputs[round] = load<V>(x + at), operands[round] = epilogue.fetch<V>(pixel(round), item.channel);
    if constexpr (BACKWARD) gradients[round] = load<V>(dy + at);
  }
  const auto row = [&](int number) {
    return load<V>(table + (i64(frame) * ROWS_OF_TABLE + number) * OUT_PITCH + item.channel);
  };
  const auto centers = row(CENTERS), x_factors = row(X_FACTORS), addends = row(ADDENDS), dy_factors = row(DY_FACTORS);
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    if (!exists(round)) continue;
    float values[V];
#pragma unroll
    for (int i = 0; i < V; ++i) {
      values[i] = x_factors[i] * (inputs[round][i] - centers[i]) + addends[i];
      if constexpr (BACKWARD) values[i] += dy_factors[i] * gradients[round][i];
    }
    epilogue.write(pixel(round), item.channel, values, operands[round]);
  }
}
