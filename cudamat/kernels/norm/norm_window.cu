// The passes FORWARD, WINDOW_TERMS and BACKWARD of local_norm.h. A thread takes DOWN pixels of a column, whose windows
// have most of their rows in common. Constants: PASS, TEXTURED and DOWN.
#include "norm/norm_reads.cuh"

// Sums the windows of DOWN pixels. `start` is the index of the element at (top, x).
inline void sum_windows(const LocalNorm& op, i64 start, int top, int x, float (&sums)[DOWN]) {
  const WindowRange across = window_of(x, op.width, op.size_x, op.blocked, PASS == BACKWARD);
  const int above = top - (op.size_y - (PASS == BACKWARD)) / 2, width = across.last - across.first;
  const int first = larger(above, 0), last = smaller(above + op.size_y + DOWN - 1, int(op.height));
  start += ((first - top) * op.width + across.first - x) * op.run;
  for (int y = first; y < last; ++y, start += op.width * op.run) {
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < width; ++i) {
      const float value = read(PASS == BACKWARD ? op.x : op.m, start + i * op.run);
      sum += PASS == BACKWARD ? value : value * value;
    }
#pragma unroll
    for (int j = 0; j < DOWN; ++j)
      if (u32(y - above - j) < u32(op.size_y)) sums[j] += sum;
  }
}

extern "C" __global__ __launch_bounds__(256) void norm_window(const LocalNorm op) {
  const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, line = op.width * op.run;
  const i64 bands = ceil_div(int(op.height), DOWN), band = thread / line, map = band / bands;
  const i64 within = thread - band * line;
  if (map >= op.maps) return;
  const int top = (band - map * bands) * DOWN, rows = op.height - top;
  const i64 start = (map * op.height + top) * line + within;
  float first[DOWN], second[DOWN], denominators[DOWN], sums[DOWN] = {};
  if constexpr (PASS != WINDOW_TERMS) sum_windows(op, start, top, within / op.run, sums);
#pragma unroll
  for (int j = 0; j < DOWN; ++j) {
    const i64 at = start + smaller(j, rows - 1) * line;
    first[j] = read(PASS == FORWARD ? op.x : op.g, at);
    if constexpr (PASS == FORWARD) continue;
    // y may be the output, so it is not read through the read-only cache.
    second[j] = PASS == WINDOW_TERMS ? op.x.data[at] : read(op.m, at);
    denominators[j] = read(op.known_denominators, at);
  }
#pragma unroll
  for (int j = 0; j < DOWN; ++j) {
    if (j >= rows) break;
    const i64 at = start + j * line;
    if constexpr (PASS == FORWARD) {
      const float denominator = op.min_div + op.add_scale * sums[j];
      if (op.denominators) op.denominators[at] = denominator;
      op.out[at] = first[j] * factor_of(denominator, op.power);
    } else if constexpr (PASS == WINDOW_TERMS) {
      op.out[at] = window_term(op, first[j], second[j], denominators[j]);
    } else {
      op.out[at] = first[j] * factor_of(denominators[j], op.power) + second[j] * sums[j];
    }
  }
}
