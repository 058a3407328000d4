// The ACROSS passes of normalisation.h. A block takes all channels of a few neighbouring positions, and a thread
// STRETCH channels of one. Each input is read once, the cost hardly depends on the window, and nothing is subtracted,
// so a large value cannot spoil the sums that it has left.
// Constants: PASS, TEXTURED, CONTRAST (m is not x), WINDOW, STRETCH, LANES (the positions in a block) and REGISTERS.
#include "norm_reads.cuh"

static_assert(STRETCH % 2, "an odd stretch keeps the threads of a warp on different banks");

enum Window { SHORT, LONG, BLOCKED };  // a SHORT one is shorter than a stretch

using Stretch = float[STRETCH];

// One position's values in shared memory, by channel, and the total of each stretch. Both lie LANES apart.
struct Column {
  float *values, *totals;
  int channels, first;  // `first` is the calling thread's first channel

  void publish(const Stretch& own) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < STRETCH; ++i) values[(first + i) * LANES] = own[i], total += own[i];
    totals[first / STRETCH * LANES] = total;
    __syncthreads();
  }

  float at(int channel) const { return u32(channel) < u32(channels) ? values[channel * LANES] : 0; }

  // Of channels [from, to).
  float sum(int from, int to) const {
    from = larger(from, 0), to = larger(from, smaller(to, channels));
    const int whole_from = u32(from + STRETCH - 1) / STRETCH, whole_to = u32(to) / STRETCH;
    const int head_end = smaller(whole_from * STRETCH, to), tail = larger(whole_to * STRETCH, head_end);
    float total = 0;
#pragma unroll
    for (int i = 0; i < STRETCH - 1; ++i) {
      if (from + i < head_end) total += values[(from + i) * LANES];
      if (tail + i < to) total += values[(tail + i) * LANES];
    }
#pragma unroll 4
    for (int stretch = whole_from; stretch < whole_to; ++stretch) total += totals[stretch * LANES];
    return total;
  }

  void short_window_sums(int start, int size, Stretch& sums) const {
    float near[2 * STRETCH - 2];
#pragma unroll
    for (int i = 0; i < STRETCH; ++i) sums[i] = near[i] = at(start + i);
#pragma unroll
    for (int shift = 1; shift < STRETCH - 1; ++shift) {
      if (shift >= size) break;
      near[STRETCH - 1 + shift] = at(start + STRETCH - 1 + shift);
#pragma unroll
      for (int i = 0; i < STRETCH; ++i) sums[i] += near[i + shift];
    }
  }

  // The windows share a core, and each adds some of the channels on either side of it.
  void long_window_sums(int start, int size, Stretch& sums) const {
    sums[STRETCH - 1] = sum(start + STRETCH - 1, start + size);
#pragma unroll
    for (int i = STRETCH - 2; i >= 0; --i) sums[i] = sums[i + 1] + at(start + i);
    float above = 0;
#pragma unroll
    for (int i = 1; i < STRETCH; ++i) sums[i] += above += at(start + size + i - 1);
  }

  // A running sum that starts afresh with each block, whose last value is then handed back down the block.
  void block_sums(const Stretch& own, int size, Stretch& sums) const {
    int place = u32(first) % u32(size);
    float running = sum(first - place, first);
    u32 ends = 0;
#pragma unroll
    for (int i = 0; i < STRETCH; ++i) {
      sums[i] = running += own[i];
      if (++place == size) place = 0, running = 0, ends |= 1u << i;
    }
    if (place) sums[STRETCH - 1] += sum(first + STRETCH, first + STRETCH + size - place);
#pragma unroll
    for (int i = STRETCH - 2; i >= 0; --i) sums[i] = ends >> i & 1 ? sums[i] : sums[i + 1];
  }

  void window_sums(const LocalNorm& op, const Stretch& own, int before, Stretch& sums) const {
    publish(own);
    if constexpr (WINDOW == BLOCKED) block_sums(own, op.size_x, sums);
    else if constexpr (WINDOW == SHORT) short_window_sums(first - before, op.size_x, sums);
    else long_window_sums(first - before, op.size_x, sums);
  }
};

extern "C" __global__ __maxnreg__(REGISTERS) void norm_across(const LocalNorm op) {
  extern __shared__ float shared[];
  const int lane = threadIdx.x % LANES, first = threadIdx.x / LANES * STRETCH;
  const Column column{shared + lane, shared + blockDim.x * STRETCH + lane, int(op.width), first};
  const i64 position = i64(blockIdx.x) * LANES + lane, start = first * op.run + position;
  const int count = position < op.run ? column.channels - first : 0;
  Stretch x, m, g, own, sums;
#pragma unroll
  for (int i = 0; i < STRETCH; ++i) {
    x[i] = i < count ? read(op.x, start + i * op.run) : 0;
    m[i] = !CONTRAST ? x[i] : i < count ? read(op.m, start + i * op.run) : 0;
    if constexpr (PASS == ACROSS_BACKWARD) g[i] = i < count ? read(op.g, start + i * op.run) : 0;
  }
#pragma unroll
  for (int i = 0; i < STRETCH; ++i) own[i] = m[i] * m[i];
  column.window_sums(op, own, op.size_x / 2, sums);
#pragma unroll
  for (int i = 0; i < STRETCH; ++i) {
    const float denominator = op.min_div + op.add_scale * sums[i], factor = factor_of(denominator, op.power);
    if constexpr (PASS == ACROSS_FORWARD) {
      if (i < count) op.out[start + i * op.run] = x[i] * factor;
    } else {
      g[i] *= factor;
      own[i] = i < count ? __fdividef(g[i] * x[i], denominator) : 0;
    }
  }
  if constexpr (PASS == ACROSS_BACKWARD) {
    __syncthreads();
    column.window_sums(op, own, (op.size_x - 1) / 2, sums);
#pragma unroll
    for (int i = 0; i < STRETCH; ++i)
      if (i < count) op.out[start + i * op.run] = g[i] - 2 * op.add_scale * op.power * m[i] * sums[i];
  }
}
