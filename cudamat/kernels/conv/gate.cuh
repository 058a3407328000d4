// With HAS_GATE, a pointwise convolution first multiplies its input by a factor for each image and channel, as
// squeeze-excite does. The multiplication happens in shared memory, and rounds as a separate kernel would.
#pragma once
#include "conv/implicit_gemm.cuh"

static_assert(!HAS_GATE || (MODE == FORWARD && TAPS == 1));

// Loads V factors for a point. Points and channels beyond the image's get some that exist, as they hold zeros.
template <int V> inline Vector<In, V> load_gate(const In* gate, u32 point, u32 channel) {
  return load<V>(gate + i64(smaller<u32>(point, POINTS - 1) / (P * Q)) * C + smaller<u32>(channel, C - V));
}

template <int V> inline void apply_gate(void* inputs, const Vector<In, V>& factors) {
  auto values = *static_cast<Vector<In, V>*>(inputs);
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(In) == 2) {
#pragma unroll
    for (int i = 0; i < V / 2; ++i) {
      if constexpr (is_same<In, f16>) asm("mul.f16x2 %0, %0, %1;" : "+r"(values.word[i]) : "r"(factors.word[i]));
      else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(values.word[i]) : "r"(factors.word[i]), "r"(0x80008000));
    }
    *static_cast<Vector<In, V>*>(inputs) = values;
    return;
  }
#endif
  float products[V];
#pragma unroll
  for (int i = 0; i < V; ++i) products[i] = values[i] * factors[i];
  store(static_cast<In*>(inputs), products);
}
