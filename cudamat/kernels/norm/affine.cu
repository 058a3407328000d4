// Computes out = epilogue(scale * x + shift + second_scale * second), from a table of per-channel coefficients. A block
// is ACROSS threads of V channels each, by DOWN threads of EACH pixels.
// With HAS_SECOND_TABLE, `second` gets the scale and shift of its own table. WRITES_RELU_MASK writes a bit mask of the
// positive results. Other constants: In, Second, PIXELS and HAS_SECOND.
#include "common/epilogue.cuh"
#include "norm/batch_norm.h"

extern "C" __global__ __launch_bounds__(ACROSS* DOWN) void affine(const In* x, const Second* second, const float* table,
                                                                  const float* second_table, u8* signs,
                                                                  const Epilogue epilogue) {
  grid_dependency_wait();
  // Blocks run in reverse order: the cache still holds what the previous kernel wrote last, and will hold what the next
  // kernel reads first.
  const u32 first = (gridDim.x - 1 - blockIdx.x) * (DOWN * EACH) + threadIdx.x / ACROSS;
  const int channel = (blockIdx.y * ACROSS + threadIdx.x % ACROSS) * V;
  if (OUT_PITCH % (ACROSS * V) && channel >= OUT_PITCH) return;
  const auto exists = [&](int i) { return PIXELS % (DOWN * EACH) == 0 || first + i * DOWN < PIXELS; };
  Vector<In, V> xs[EACH];
  Vector<Second, V> seconds[EACH];
  Epilogue::Operands<V> operands[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (!exists(i)) continue;
    const i64 at = i64(first + i * DOWN) * OUT_PITCH + channel;
    xs[i] = load<V>(x + at), operands[i] = epilogue.fetch<V>(first + i * DOWN, channel);
    if constexpr (HAS_SECOND) seconds[i] = load<V>(second + at);
  }
  const auto row = [&](const float* of, int number) { return load<V>(of + number * OUT_PITCH + channel); };
  const auto uniform = epilogue.uniform<V>(channel);
  const auto scale = row(table, SCALE_ROW);
  const auto second_scale = HAS_SECOND_TABLE ? row(second_table, SCALE_ROW) : row(table, SECOND_SCALE_ROW);
  float shift[V];
#pragma unroll
  for (int j = 0; j < V; ++j) {
    shift[j] = row(table, SHIFT_ROW)[j];
    if constexpr (HAS_SECOND_TABLE) shift[j] += row(second_table, SHIFT_ROW)[j];
  }
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    if (!exists(i)) continue;
    float values[V];
#pragma unroll
    for (int j = 0; j < V; ++j)
      values[j] = fmaf(scale[j], xs[i][j], HAS_SECOND ? fmaf(second_scale[j], seconds[i][j], shift[j]) : shift[j]);
    epilogue.write(first + i * DOWN, channel, values, operands[i], uniform);
    if constexpr (WRITES_RELU_MASK) {
      u32 bits = 0;
#pragma unroll
      for (int j = 0; j < V; ++j) bits |= (values[j] > 0) << j;
      signs[i64(first + i * DOWN) * (OUT_PITCH / 8) + channel / 8] = bits;
    }
  }
}
