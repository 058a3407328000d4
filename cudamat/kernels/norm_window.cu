// The passes FORWARD, SHARES and BACKWARD of normalisation.h, with a thread for each element.
// Constants: PASS and TEXTURED.
#include "norm_reads.cuh"

inline float window_sum(const LocalNorm& op, i64 at) {
  const i64 pixel = at / op.run, line = pixel / op.width, x = pixel - line * op.width, y = line % op.height;
  const Reach across = window_of(x, op.width, op.size_x, op.blocked, PASS == BACKWARD);
  const Reach down = window_of(y, op.height, op.size_y, false, PASS == BACKWARD);
  const int width = across.last - across.first, height = down.last - down.first;
  i64 start = at + ((down.first - y) * op.width + across.first - x) * op.run;
  float sum = 0;
  for (int j = 0; j < height; ++j, start += op.width * op.run)
#pragma unroll 4
    for (int i = 0; i < width; ++i) {
      const float value = read(PASS == BACKWARD ? op.x : op.m, start + i * op.run);
      sum += PASS == BACKWARD ? value : value * value;
    }
  return sum;
}

extern "C" __global__ __launch_bounds__(256) void norm_window(const LocalNorm op) {
  const i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (at >= op.maps * op.height * op.width * op.run) return;
  if constexpr (PASS == FORWARD) {
    const float x = read(op.x, at), denominator = op.min_div + op.add_scale * window_sum(op, at);
    if (op.denominators) op.denominators[at] = denominator;
    op.out[at] = x * factor_of(denominator, op.power);
  } else if constexpr (PASS == SHARES) {  // y may be the output, which rules out the read-only paths
    op.out[at] = share_of(op, read(op.g, at), op.x.data[at], read(op.known_denominators, at));
  } else {
    const float g = read(op.g, at), m = read(op.m, at), denominator = read(op.known_denominators, at);
    op.out[at] = g * factor_of(denominator, op.power) + m * window_sum(op, at);
  }
}
