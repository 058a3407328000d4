// The ACROSS passes of local_norm.h. A block takes all channels of LANES adjacent positions, and a thread takes a chunk
// of CHUNK channels of one position. Each input is read once, and the cost hardly depends on the window size. Nothing
// is subtracted, so a large value cannot spoil the sums of later windows.
// Constants: those above, PASS, TEXTURED, CONTRAST (m is not x), WINDOW and REGISTERS.
#include "norm/norm_reads.cuh"

static_assert(CHUNK % 2, "an odd chunk keeps the threads of a warp on different banks");

enum Window { SHORT, LONG, BLOCKED };  // A SHORT window is shorter than a chunk.

using Chunk = float[CHUNK];

// One position's shared memory, whose entries are LANES apart: a value for each channel, with a chunk of zeros on
// either side, and a total for each chunk.
struct Column {
  float *values, *totals;
  int chunks, own_chunk;

  int first() const { return own_chunk * CHUNK; }

  void clear_margins() const {
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      if (own_chunk == 0) values[(i - CHUNK) * LANES] = 0;
      if (own_chunk == chunks - 1) values[(first() + CHUNK + i) * LANES] = 0;
    }
  }

  void publish(const Chunk& own) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) values[(first() + i) * LANES] = own[i], total += own[i];
    if constexpr (WINDOW == LONG) totals[own_chunk * LANES] = total;
    __syncthreads();
  }

  // Returns a pointer to the values from any channel on. Up to one chunk may be read from it.
  const float* from(int channel) const { return values + smaller(larger(channel, -CHUNK), chunks * CHUNK) * LANES; }

  float sum_of(const float* entries, int begin, int end) const {
    float sum = 0;
#pragma unroll 4
    for (int i = larger(begin, 0); i < smaller(end, chunks); ++i) sum += entries[i * LANES];
    return sum;
  }

  void short_window_sums(const Chunk& own, int before, int size, Chunk& sums) const {
    publish(own);
    const float* start = values + (first() - before) * LANES;
    float near[2 * CHUNK - 2];
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) sums[i] = near[i] = start[i * LANES];
#pragma unroll
    for (int shift = 1; shift < CHUNK - 1; ++shift) {
      if (shift >= size) break;
      near[CHUNK - 1 + shift] = start[(CHUNK - 1 + shift) * LANES];
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) sums[i] += near[i + shift];
    }
  }

  // A thread's windows have a common core: a head, whole chunks and a tail. Each adds some channels on either side.
  void long_window_sums(const Chunk& own, int before, int size, Chunk& sums) const {
    publish(own);
    const int core = size - CHUNK + 1, head = smaller<int>(u32(before + 1) % CHUNK, core);
    const int whole = u32(core - head) / CHUNK, tail = core - head - whole * CHUNK;
    const int start = first() - before, end = start + size, first_whole = own_chunk + 1 - u32(before + 1) / CHUNK;
    const float *below = from(start), *heads = from(start + CHUNK - 1), *tails = from(end - tail), *above = from(end);
    float sum = sum_of(totals, first_whole, first_whole + whole);
#pragma unroll
    for (int i = 0; i < CHUNK - 1; ++i) {
      if (i < head) sum += heads[i * LANES];
      if (i < tail) sum += tails[i * LANES];
    }
    sums[CHUNK - 1] = sum, sum = 0;
#pragma unroll
    for (int i = CHUNK - 2; i >= 0; --i) sums[i] = sums[i + 1] + below[i * LANES];
#pragma unroll
    for (int i = 1; i < CHUNK; ++i) sums[i] += sum += above[(i - 1) * LANES];
  }

  // A thread sums the pieces of blocks in its chunk. It publishes the first and last, which may extend into other
  // chunks.
  void block_sums(const Chunk& own, int size, Chunk& sums) const {
    const int before = u32(first()) % u32(size);
    u32 ends = 0;
    int end = size - before;
    for (; end <= CHUNK; end += size) ends |= 1u << (end - 1);
    float running = 0;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) sums[i] = running + own[i], running = ends >> i & 1 ? 0 : sums[i];
#pragma unroll
    for (int i = CHUNK - 2; i >= 0; --i) sums[i] = ends >> i & 1 ? sums[i] : sums[i + 1];
    values[own_chunk * LANES] = sums[0], totals[own_chunk * LANES] = running;
    __syncthreads();
    const float below = sum_of(totals, u32(first() - before) / CHUNK, own_chunk);
    const float above = sum_of(values, own_chunk + 1, u32(first() + end - 1) / CHUNK + 1);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
      if (!(ends & ((1u << i) - 1))) sums[i] += below;
      if (!(ends >> i)) sums[i] += above;
    }
  }

  void window_sums(const Chunk& own, int before, int size, Chunk& sums) const {
    if constexpr (WINDOW == BLOCKED) block_sums(own, size, sums);
    else if constexpr (WINDOW == SHORT) short_window_sums(own, before, size, sums);
    else long_window_sums(own, before, size, sums);
  }
};

extern "C" __global__ __maxnreg__(REGISTERS) void norm_across(const LocalNorm op) {
  extern __shared__ float shared[];
  float* const values = shared + CHUNK * LANES + threadIdx.x % LANES;
  float* const totals = values + (blockDim.x + LANES) * CHUNK;
  const Column column{values, totals, int(blockDim.x / LANES), int(threadIdx.x / LANES)};
  const u32 run = op.run, position = blockIdx.x * LANES + threadIdx.x % LANES;
  const i64 start = u64(run) * u32(column.first()) + position;
  const int count = position < run ? int(op.width) - column.first() : 0;
  const auto at = [&](int i) { return start + u64(run) * u32(i); };
  Chunk x, m, g, own, sums;
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    x[i] = i < count ? read(op.x, at(i)) : 0;
    m[i] = !CONTRAST ? x[i] : i < count ? read(op.m, at(i)) : 0;
    if constexpr (PASS == ACROSS_BACKWARD) g[i] = i < count ? read(op.g, at(i)) : 0;
  }
  if constexpr (WINDOW != BLOCKED) column.clear_margins();
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) own[i] = m[i] * m[i];
  column.window_sums(own, op.size_x / 2, op.size_x, sums);
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    const float logarithm = fast_log2(op.min_div + op.add_scale * sums[i]), factor = fast_exp2(-op.power * logarithm);
    if constexpr (PASS == ACROSS_FORWARD) sums[i] = x[i] * factor;
    else g[i] *= factor, own[i] = i < count ? g[i] * x[i] * fast_exp2(-logarithm) : 0;
  }
  if constexpr (PASS == ACROSS_BACKWARD) {
    __syncthreads();
    column.window_sums(own, (op.size_x - 1) / 2, op.size_x, sums);
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) sums[i] = g[i] - 2 * op.add_scale * op.power * m[i] * sums[i];
  }
  float* out = op.out + start;
#pragma unroll
  for (int i = 0; i < CHUNK; ++i, out += run)
    if (i < count) *out = sums[i];
}
