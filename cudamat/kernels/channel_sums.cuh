// Batch norm's sums, taken by the kernel that writes the values: for each channel, of out and of out * paired.
// Each block writes its own row of `parts`, laid out [channel][2]. SUMMED comes from ops/epilogue.py.
#pragma once
#include "epilogue.cuh"

enum Summed { NOTHING, WITH_ITSELF, WITH_PAIRED };

struct ChannelSums {
  const Out* paired;
  float* parts;

  template <int V> Vector<Out, V> fetch(int pixel, int channel) const {
    if constexpr (SUMMED == WITH_PAIRED) return load<V>(paired + i64(pixel) * OUT_PITCH + channel);
    return {};
  }

  template <int V> static void add(float (&sums)[2 * V], const Vector<Out, V>& written, const Vector<Out, V>& fetched) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      sums[2 * i] += written[i];
      sums[2 * i + 1] += written[i] * (SUMMED == WITH_PAIRED ? fetched[i] : written[i]);
    }
  }

  // Adds up the DOWN lines of `shared`, each with the sums of WIDTH channels from `first` on.
  template <int DOWN, int WIDTH> void finish(const float* shared, int thread, int threads, int part, int first) const {
    for (int i = thread; i < 2 * WIDTH; i += threads) {
      float total = 0;
#pragma unroll 16
      for (int line = 0; line < DOWN; ++line) total += shared[line * 2 * WIDTH + i];
      if (2 * first + i < 2 * OUT_PITCH) parts[(i64(part) * OUT_PITCH + first) * 2 + i] = total;
    }
  }
};
