// Batch norm's sums, fused into the kernel that writes the values: each channel's sums of out and of out * paired.
// SUMMED and the struct's fields come from ops/target.py.
#pragma once
#include "common/epilogue.cuh"
#include "norm/block_sums.cuh"

enum Summed { NOTHING, WITH_ITSELF, WITH_PAIRED, WITH_SAVED };

struct ChannelSums {
  const Out* paired;
  float* partials;

  template <int V> Vector<Out, V> fetch(int pixel, int channel) const {
    if constexpr (SUMMED == WITH_PAIRED) return load<V>(paired + i64(pixel) * OUT_PITCH + channel);
    return {};
  }

  template <int V>
  static void add(float (&sums)[2 * V], const Vector<Out, V>& written, const Epilogue::Operands<V>& operands,
                  const Vector<Out, V>& fetched) {
    const auto& other = SUMMED == WITH_PAIRED ? fetched : SUMMED == WITH_SAVED ? operands.saved : written;
#pragma unroll
    for (int i = 0; i < V; ++i) sums[2 * i] += written[i], sums[2 * i + 1] += written[i] * other[i];
  }
};
