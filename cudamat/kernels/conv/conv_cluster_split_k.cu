// A small forward product on Hopper, whose time is mostly waiting. Its filters and biases must never change.
//
// A block has one tile. It starts while the kernel before it still runs, and fetches its filters meanwhile. The SPLITS
// blocks of a cluster share the tile's depth; each then gets the others' sums for some rows, and finishes those.
#include "conv/fragments.cuh"
#include "conv/tma_pipeline.cuh"

constexpr int STEPS = TAPS * SLABS, OWN_ROWS = BM / SPLITS, MULTIPLIERS = 128;
constexpr int V = 4, ACROSS = BN / V, DOWN = MULTIPLIERS / ACROSS, TURNS = ceil_div(OWN_ROWS, DOWN);
using BlockTile = Tile<COLUMNS, STEPS>;

struct Inbox {
  alignas(16) float sums[SPLITS][OWN_ROWS][BN + 16];  // the padding spreads rows over the banks
  alignas(16) u64 barrier;
};
static_assert(MODE == FORWARD && BM == 64 && MULTIPLIERS % ACROSS == 0 && RING_BYTES + sizeof(Inbox) == SHARED_BYTES);

// Releasing before the wait would let a whole chain of kernels crowd in, which is slower.
inline void await_inputs() {
  await_earlier_kernels();
  release_later_kernels();
}

inline void produce(Ring ring, const TensorMap& image, const TensorMap& filters, const BlockTile& tile) {
  const int ahead = smaller(STAGES, tile.last - tile.first);
  for (int stage = 0; stage < ahead; ++stage) {
    const Ring own{ring.base, u32(stage)};
    arrive_expecting(own.full(), STAGE_BYTES);
    copy_filters(own.b(), filters, own.full(), tile.column, tile.first + stage);
  }
  await_inputs();
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage, ring.advance())
    if (stage < ahead) copy_patches(ring.a(), image, ring.full(), tile.row, tile.first + stage);
#pragma unroll 1
  for (int step = tile.first + STAGES; step < tile.last; ++step, ring.advance()) {
    await(ring.empty(), ring.phase ^ 1);
    arrive_expecting(ring.full(), STAGE_BYTES);
    copy_patches(ring.a(), image, ring.full(), tile.row, step);
    copy_filters(ring.b(), filters, ring.full(), tile.column, step);
  }
}

// Hands each row of the sums to the block that finishes it, and waits for this block's own.
inline void exchange(const float (&sums)[BN / 2], Inbox& inbox, int split) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half)
#pragma unroll
    for (int column = 0; column < BN; column += 16) {
      const int row = threadIdx.x / 32 * 16 + lane / 4 + 8 * half;
      float values[V], *to = &inbox.sums[split][row % OWN_ROWS][column + lane % 2 * 8 + lane % 4 / 2 * 4];
      interleave<2>(sums + column / 2 + 2 * half, sums + column / 2 + 2 * half + 4, 1, values);
      if constexpr (SPLITS == 1) store(to, values);
      else send(row / OWN_ROWS, shared_address(to), shared_address(&inbox.barrier), values);
    }
  if constexpr (SPLITS == 1) meet<1, MULTIPLIERS>();
  else await_sent(shared_address(&inbox.barrier));
}

inline void consume(Ring ring, Inbox& inbox, const BlockTile& tile, const Epilogue& epilogue) {
  const int own_column = threadIdx.x % ACROSS * V, column = tile.column + own_column;
  const auto for_each_own = [&](auto visit) {
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int own_row = threadIdx.x / ACROSS + turn * DOWN, row = tile.row + tile.split * OWN_ROWS + own_row;
      if (own_row < OWN_ROWS && row < ROWS && column < COLUMNS) visit(turn, own_row, place(row, column));
    }
  };
  constexpr int BIASES = BIAS_PIXELS > 1 ? TURNS : 1;
  Vector<float, V> biases[BIASES];
  Epilogue::Operands<V> operands[TURNS];
  for_each_own([&](int turn, int, Place at) {
    if (turn < BIASES) biases[turn] = epilogue.fetch_biases<V>(at.pixel, at.channel);
  });
  await_inputs();
  for_each_own([&](int turn, int, Place at) { operands[turn] = epilogue.fetch<V>(at.pixel, at.channel); });
  float sums[1][BN / 2];
  multiply_steps(ring, sums, 0, tile.first, tile.last);
  pin(sums[0]);
  exchange(sums[0], inbox, tile.split);
  for_each_own([&](int turn, int own_row, Place at) {
    float values[V] = {};
#pragma unroll
    for (int split = 0; split < SPLITS; ++split) {
      const auto part = load<V>(&inbox.sums[split][own_row][own_column]);
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] += part[i];
    }
    epilogue.write(at.pixel, at.channel, values, operands[turn], biases[turn % BIASES]);
  });
}

extern "C" __global__ __cluster_dims__(SPLITS, 1, 1)
    __launch_bounds__(MULTIPLIERS + 32) void conv_cluster_split_k(const __grid_constant__ TensorMap image,
                                                                  const __grid_constant__ TensorMap filters,
                                                                  const Epilogue epilogue) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared)};
  Inbox& inbox = *reinterpret_cast<Inbox*>(shared + RING_BYTES);
  const BlockTile tile(blockIdx.x % SPLITS * BlockTile::PER_SPLIT + blockIdx.x / SPLITS);
  if (threadIdx.x < STAGES) {
    const Ring own{ring.base, threadIdx.x};
    init_barrier(own.full(), 1), init_barrier(own.empty(), 1);
    publish_barriers();
  }
  if (threadIdx.x == MULTIPLIERS) prefetch(filters), prefetch(image);
  if (SPLITS > 1 && threadIdx.x == 32) {
    init_barrier(shared_address(&inbox.barrier), 1);
    arrive_expecting(shared_address(&inbox.barrier), BM * BN * sizeof(float));
  }
  __syncthreads();
  if constexpr (SPLITS > 1) enter_cluster(), await_cluster();
  if (threadIdx.x < MULTIPLIERS) consume(ring, inbox, tile, epilogue);
  else if (threadIdx.x == MULTIPLIERS) produce(ring, image, filters, tile);
}
