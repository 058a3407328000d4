// A small, latency-bound forward convolution on Hopper. Its filters must never change.
//
// A block has one tile. With programmatic dependent launch, it loads its filters while the previous kernel still runs.
// The SPLITS blocks of a cluster split the tile's depth (split-K). Each then receives the others' partial sums for some
// of the rows, and runs the epilogue on those rows.
#include "conv/tma_pipeline.cuh"

constexpr int OWN_ROWS = BM / SPLITS, CONSUMER_THREADS = 128;
constexpr int V = 4, ACROSS = BN / V, DOWN = CONSUMER_THREADS / ACROSS, ITERATIONS = ceil_div(OWN_ROWS, DOWN);
using BlockTile = Tile<COLUMNS, STEPS>;

struct PartialSums {
  alignas(16) float sums[SPLITS][OWN_ROWS][BN + 16];  // The padding avoids bank conflicts.
  alignas(16) u64 barrier;
};
static_assert(MODE == FORWARD && !KEEPS_FILTERS && BM == 64 && CONSUMER_THREADS % ACROSS == 0 &&
              RING_BYTES + sizeof(PartialSums) == SHARED_BYTES);

// Launching dependents before the wait would let a whole chain of kernels start at once, which is slower.
inline void wait_for_inputs() {
  grid_dependency_wait();
  launch_dependents();
}

inline void produce(Ring ring, const Maps& maps, const BlockTile& tile) {
  const int ahead = smaller(STAGES, tile.last - tile.first);
  for (int stage = 0; stage < ahead; ++stage) {
    const Ring own{ring.base, u32(stage)};
    mbarrier_arrive_expect_tx(own.full(), STAGE_BYTES);
    maps.load_filters(own.b(0), own.full(), tile.column, tile.first + stage);
  }
  wait_for_inputs();
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage, ring.advance())
    if (stage < ahead) maps.load_rows(ring.a(), ring.full(), tile.row, tile.first + stage);
#pragma unroll 1
  for (int step = tile.first + STAGES; step < tile.last; ++step, ring.advance()) {
    mbarrier_wait(ring.empty(), ring.phase ^ 1);
    mbarrier_arrive_expect_tx(ring.full(), STAGE_BYTES);
    maps.load_rows(ring.a(), ring.full(), tile.row, step);
    maps.load_filters(ring.b(step), ring.full(), tile.column, step);
  }
}

// Sends each row of the sums to the block that owns it, and waits for this block's rows.
inline void exchange(const float (&sums)[BN / 2], PartialSums& partials, int split) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half)
#pragma unroll
    for (int column = 0; column < BN; column += 16) {
      const int row = threadIdx.x / 32 * 16 + lane / 4 + 8 * half;
      float values[V], *to = &partials.sums[split][row % OWN_ROWS][column + lane % 2 * 8 + lane % 4 / 2 * 4];
      interleave<2>(sums + column / 2 + 2 * half, sums + column / 2 + 2 * half + 4, 1, values);
      if constexpr (SPLITS == 1) store(to, values);
      else store_to_cluster(row / OWN_ROWS, shared_address(to), shared_address(&partials.barrier), values);
    }
  if constexpr (SPLITS == 1) named_barrier_sync<CONSUMER_THREADS>(1);
  else mbarrier_wait_cluster(shared_address(&partials.barrier));
}

inline void consume(Ring ring, PartialSums& partials, const BlockTile& tile, const In* gate, const Epilogue& epilogue) {
  const int own_column = threadIdx.x % ACROSS * V, column = tile.column + own_column;
  const auto for_each_own = [&](auto visit) {
#pragma unroll
    for (int iteration = 0; iteration < ITERATIONS; ++iteration) {
      const int own_row = threadIdx.x / ACROSS + iteration * DOWN, row = tile.row + tile.split * OWN_ROWS + own_row;
      if (own_row < OWN_ROWS && row < ROWS && column < COLUMNS) visit(iteration, own_row, output_position(row, column));
    }
  };
  Epilogue::Operands<V> operands[ITERATIONS];
  wait_for_inputs();
  const auto uniform = epilogue.uniform<V>(column < COLUMNS ? output_position(0, column).channel : 0);
  for_each_own(
      [&](int iteration, int, OutputPosition at) { operands[iteration] = epilogue.fetch<V>(at.pixel, at.channel); });
  float sums[1][BN / 2];
  multiply_steps(ring, sums, 0, tile, gate);
  fence_accumulators(sums[0]);
  exchange(sums[0], partials, tile.split);
  for_each_own([&](int iteration, int own_row, OutputPosition at) {
    float values[V] = {};
#pragma unroll
    for (int split = 0; split < SPLITS; ++split) {
      const auto partial = load<V>(&partials.sums[split][own_row][own_column]);
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] += partial[i];
    }
    epilogue.write(at.pixel, at.channel, values, operands[iteration], uniform);
  });
}

extern "C" __global__ __cluster_dims__(SPLITS, 1, 1)
    __launch_bounds__(CONSUMER_THREADS + 32) void conv_cluster_split_k(const __grid_constant__ Maps maps,
                                                                       const In* gate, const Epilogue epilogue) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared)};
  PartialSums& partials = *reinterpret_cast<PartialSums*>(shared + RING_BYTES);
  const BlockTile tile(blockIdx.x % SPLITS * BlockTile::PER_SPLIT + blockIdx.x / SPLITS);
  if (threadIdx.x < STAGES) {
    const Ring own{ring.base, threadIdx.x};
    mbarrier_init(own.full(), 1), mbarrier_init(own.empty(), 1);
    fence_proxy_async();
  }
  if (threadIdx.x == CONSUMER_THREADS) maps.prefetch();
  if (SPLITS > 1 && threadIdx.x == 32) {
    mbarrier_init(shared_address(&partials.barrier), 1);
    mbarrier_arrive_expect_tx(shared_address(&partials.barrier), BM * BN * sizeof(float));
  }
  __syncthreads();
  if constexpr (SPLITS > 1) cluster_arrive(), cluster_wait();
  if (threadIdx.x < CONSUMER_THREADS) consume(ring, partials, tile, gate, epilogue);
  else if (threadIdx.x == CONSUMER_THREADS) produce(ring, maps, tile);
}
