// A thread per four elements, which one Philox draw fills. Constant: NORMAL.
#include "philox.h"

extern "C" __global__ void random_fill(float* out, i64 size, u64 seed, u64 draw) {
  const i64 group = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  float numbers[4];
  draw_four(NORMAL, philox(seed, draw, group), numbers);
  if (u64(out) % 16 == 0 && 4 * group + 4 <= size) return store(out + 4 * group, numbers);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (4 * group + i < size) out[4 * group + i] = numbers[i];
}
