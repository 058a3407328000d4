// Float32 convolution on Hopper's tensor cores. Each operand is the exact sum of three bfloat16 parts, and the six
// largest of their nine products are summed. Each of the other three is at most 2^-25 of the whole product.
//
// One producer warpgroup fills a ring of STAGES stages, and GROUPS consumer warpgroups multiply 64 rows each. While
// one consumer splits or adds, another keeps the tensor cores busy. Blocks are persistent.
#include "conv/bf16x6_ring.cuh"
#include "conv/fragments.cuh"
#include "conv/gate.cuh"

constexpr int GROUPS = BM / 64, SLICES = BK / 16;
static_assert(THREADS == 128 * (GROUPS + 1));

// Register i of a fragment holds two depths of one row. A warp takes its even rows first, which avoids bank conflicts.
inline int fragment_row(int i) {
  return threadIdx.x / 32 * 16 + threadIdx.x / 4 % 4 * 2 + threadIdx.x / 16 % 2 + i % 2 * 8;
}
inline int fragment_depth(int slice, int i) { return 16 * slice + threadIdx.x % 4 * 2 + i / 2 * 8; }

// Waits for a stage, and splits this thread's share of `a`.
inline void load_fragments(const Ring& ring, const float* gate, int first_row, int step, u32 (&a)[SLICES][PARTS][4]) {
  Vector<float, 2> factors[4 * SLICES];
#pragma unroll
  for (int i = 0; i < 4 * SLICES * HAS_GATE; ++i)
    factors[i] = load_gate<2>(gate, first_row + fragment_row(i % 4), step * BK + fragment_depth(i / 4, i % 4));
  mbarrier_wait(ring.full(), ring.phase);
#pragma unroll
  for (int i = 0; i < 4 * SLICES; ++i) {
    const int row = fragment_row(i % 4), depth = fragment_depth(i / 4, i % 4);
    const float* at = ring.stage().a_at(row, depth);
    float first = A_TRANSPOSED ? *at : load<2>(at)[0];
    float second = A_TRANSPOSED ? *ring.stage().a_at(row, depth + 1) : load<2>(at)[1];
    if constexpr (HAS_GATE) first *= factors[i][0], second *= factors[i][1];
    split_pair(first, second, a[i / 4][HIGH][i % 4], a[i / 4][MIDDLE][i % 4], a[i / 4][LOW][i % 4]);
  }
}

// Adds one step's products to `totals`. Tensor cores truncate their sums, which over the whole depth would be a bias.
// So each step starts a new sum, with its smallest products first, and that sum is added with rounding.
inline void add_products(const Ring& ring, const u32 (&a)[SLICES][PARTS][4], float (&totals)[BN / 2]) {
  constexpr Part ORDER[][2] = {{LOW, HIGH},    {HIGH, LOW},    {MIDDLE, MIDDLE},
                               {MIDDLE, HIGH}, {HIGH, MIDDLE}, {HIGH, HIGH}};
  const u64 b = half_line_descriptor(shared_address(&ring.stage().b));
  float sums[BN / 2];
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 6 * SLICES; ++i) {
    const int slice = i % SLICES, a_part = ORDER[i / SLICES][0], b_part = ORDER[i / SLICES][1];
    const int offset = sizeof(bf16) * (b_part * BN * 32 + 16 * slice * (B_TRANSPOSED ? 32 : 1));
    wgmma<BN, B_TRANSPOSED>(sums, a[slice][a_part], advanced(b, offset), i > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_accumulators(sums);
  if (threadIdx.x % 32 == 0) mbarrier_arrive(ring.empty());
#pragma unroll
  for (int i = 0; i < BN / 2; ++i) totals[i] = fmaf(sums[i], 1 / (PART_SCALE * PART_SCALE), totals[i]);
}

// Returns one element of a tile without tensor cores.
inline float plain_sum(const Operands& operands, const BlockTile& tile, int row, int column) {
  const auto value = [](Element at) { return at.source.exists ? at.operand[at.source.offset] : 0; };
  double sum = 0;
#pragma unroll 1
  for (int i = 0; i < (tile.last - tile.first) * BK && sum == sum; ++i) {
    const int step = tile.first + i / BK;
    float a = value(a_element(operands, row, step, i % BK));
    if constexpr (HAS_GATE) a *= load_gate<1>(operands.gate, row, step * BK + i % BK)[0];
    sum += double(a) * value(b_element(operands, column, step, i % BK));
  }
  return sum;
}

// Splitting turns an infinity into NaN, and the scaling overflows from operands of 2^112 or sums of 2^96. Either leaves
// a total that is not finite, and such totals are computed again.
inline void recompute_overflows(const Operands& operands, const BlockTile& tile, float (&totals)[BN / 2]) {
  float zeros[4] = {};
#pragma unroll
  for (int i = 0; i < BN / 2; ++i) zeros[i % 4] = fmaf(totals[i], 0, zeros[i % 4]);
  if (zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0) return;
#pragma unroll 1
  for (int i = 0; i < BN / 2; ++i) {  // The totals rotate, because registers cannot be indexed.
    const int row = tile.row + fragment_row(i / 2), column = tile.column + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    const float total = isfinite(totals[0]) ? totals[0] : plain_sum(operands, tile, row, column);
#pragma unroll
    for (int j = 0; j < BN / 2; ++j) totals[j] = j + 1 < BN / 2 ? totals[(j + 1) % (BN / 2)] : total;
  }
}

inline void consume(Ring ring, const Operands& operands, const Epilogue& epilogue) {
  for (int number = blockIdx.x; number < BlockTile::COUNT; number += gridDim.x) {
    const BlockTile tile(number);
    float totals[BN / 2] = {};
#pragma unroll 1
    for (int step = tile.first; step < tile.last; ++step, ring.advance()) {
      u32 a[SLICES][PARTS][4];
      load_fragments(ring, operands.gate, tile.row, step, a);
      add_products(ring, a, totals);
    }
    recompute_overflows(operands, tile, totals);
    __syncwarp();
    // `write_strip` adds the row that a lane usually has.
    write_strip<BN>(epilogue, totals, tile.row + fragment_row(0) - threadIdx.x % 32 / 4, tile.split,
                    [&](int offset) { return tile.column + offset; });
  }
}

constexpr int INITIAL_REGISTERS = 65536 / THREADS / RESIDENT_BLOCKS / 8 * 8;
// Wide tiles take registers from the producer, which needs few unless it splits.
constexpr bool REALLOCATES_REGISTERS = GROUPS * BN > 192;
constexpr int CONSUMER_REGISTERS = GROUPS == 3 ? 160 : 184;
constexpr int PRODUCER_REGISTERS = (GROUPS + 1) * INITIAL_REGISTERS - GROUPS * CONSUMER_REGISTERS;

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void conv_bf16x6(const __grid_constant__ Maps maps,
                                                                                   const Operands operands,
                                                                                   const SplitB* split_filters,
                                                                                   const Epilogue epilogue) {
  extern __shared__ Stage stages[];
  if (threadIdx.x < STAGES) {
    const Ring own{stages, threadIdx.x};
    mbarrier_init(own.full(), FULL_ARRIVALS), mbarrier_init(own.empty(), 4 * GROUPS);
    fence_proxy_async();
  }
  __syncthreads();
  grid_dependency_wait();
  if (threadIdx.x < 128 * GROUPS) {
    if constexpr (REALLOCATES_REGISTERS) set_max_registers<INITIAL_REGISTERS, CONSUMER_REGISTERS>();
    consume({stages}, operands, epilogue);
  } else {
    if constexpr (REALLOCATES_REGISTERS) set_max_registers<INITIAL_REGISTERS, PRODUCER_REGISTERS>();
    produce({stages}, operands, maps, split_filters);
  }
}
