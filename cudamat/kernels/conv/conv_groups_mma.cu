// The forward pass or the input gradient of group_tiles.cuh. A warp keeps its filters in registers. Results pass
// through shared memory, rounded to 16 bits, so that the epilogue reads and writes whole cache lines while the next
// tile loads. Other constants: CHANNELS, FILTER_PITCH, IS_GRADIENT, HAS_FIXED_FILTERS, SUMS_PIXELS, SUMMED and
// RESIDENT_BLOCKS.
#include "conv/group_tiles.cuh"
#include "norm/channel_sums.cuh"

constexpr int V = 8, IMAGE_SLOTS = TILE_HEIGHT * TILE_WIDTH, SLOTS = TILE_IMAGES * IMAGE_SLOTS;
// The sums start from the bias if they can, so that no digits are lost where the two cancel.
constexpr bool STARTS_FROM_BIAS = BIAS_PIXELS == 1 && SCALE == 1;

struct Shared {
  Halo halo;
  alignas(16) In staged[SLOTS][SLOT];
};
static_assert(larger<int>(sizeof(Shared), THREADS * 2 * V * sizeof(float)) == SHARED_BYTES);

// A lane's part of an 8 x 8 matrix for each tap and unit: two input channels for one output channel.
struct Filters {
  u32 at[R][S * UNITS];
  float bias[2] = {};

  Filters(const In* filters, const Epilogue& epilogue, const Lane& lane) {
    const u32 output = lane.channel + lane.number / 4;
#pragma unroll
    for (int unit = 0; unit < UNITS; ++unit) {
      const u32 first_input = lane.first_input_channel() + 8 * unit + lane.number % 4 * 2;
      const auto weight = [&](u32 input, int tap) -> u32 {
        const u32 filter = IS_GRADIENT ? input : output, channel = (IS_GRADIENT ? output : input) % GROUP;
        const In* own = filters + i64(filter) * (R * S * FILTER_PITCH) + channel;
        const bool exists = (GROUP % 8 == 0 || input / GROUP == output / GROUP) & (output < CHANNELS);
        return exists ? own[(IS_GRADIENT ? R * S - 1 - tap : tap) * FILTER_PITCH].bits : 0;
      };
#pragma unroll
      for (int tap = 0; tap < R * S; ++tap) {
        u32& pair = at[tap / S][tap % S * UNITS + unit];
        if constexpr (GROUP == 1) pair = weight(first_input + output % 2, tap) << output % 2 * 16;
        else pair = weight(first_input, tap) | weight(first_input + 1, tap) << 16;
      }
    }
    if (STARTS_FROM_BIAS && lane.exists())
      for (int i = 0; i < 2; ++i) bias[i] = epilogue.bias[lane.channel + lane.number % 4 * 2 + i];
  }
};

// The taps along a row that the columns PHASE modulo SPREAD_X use. Their units are multiplied two at a time.
template <int PHASE> struct Taps {
  static constexpr int next(int s) { return s >= S || Columns::position(PHASE, s) % SPREAD_X == 0 ? s : next(s + 1); }
  static constexpr int FIRST = next(0), GAP = next(FIRST + 1) - FIRST, COUNT = ceil_div(S - FIRST, GAP) * UNITS;
  static constexpr int tap(int index) { return FIRST + index / UNITS * GAP; }
  static constexpr int offset(int index) { return Halo::offset(Columns::position(PHASE, tap(index)), index % UNITS); }
  static u32 weights(const Filters& filters, int r, int index) {
    return filters.at[r][tap(index) * UNITS + index % UNITS];
  }
};

// Computes and stages this warp's columns of each phase from PHASE on.
template <int PHASE = 0> inline void multiply(Shared& shared, const Filters& filters, const Lane& lane) {
  using Own = Taps<PHASE>;
  const u32 first = shared.halo.address(lane, lane.number % 16);
  In* staged[2];
  bool exists[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 column = 16 * lane.strip + 8 * half + lane.number / 4;
    exists[half] = column < STRIP_COLUMNS;
    staged[half] = &shared.staged[column / STRIP_WIDTH * IMAGE_SLOTS + column % STRIP_WIDTH * SPREAD_X + PHASE]
                                 [lane.within + lane.number % 4 * 2];
  }
  float sums[TILE_HEIGHT][4];
#pragma unroll
  for (int i = 0; i < 4 * TILE_HEIGHT; ++i) sums[i / 4][i % 4] = filters.bias[i % 2];
#pragma unroll
  for (int row = 0; row < Rows::HALO; ++row) {
#pragma unroll
    for (int step = 0; step < Own::COUNT / 2; ++step) {
      u32 inputs[4];
      const u32 own = first + (lane.number < 16 ? Own::offset(2 * step) : Own::offset(2 * step + 1));
      load_matrices<false>(own + 2 * row * Halo::ROW_LENGTH, inputs);
#pragma unroll
      for (int r = 0; r < R; ++r)
        if (const int y = output_row(row, r); y >= 0)
          mma(sums[y], inputs, Own::weights(filters, r, 2 * step), Own::weights(filters, r, 2 * step + 1));
    }
    if constexpr (Own::COUNT % 2) {
      u32 inputs[2];
      load_matrices(first + Own::offset(Own::COUNT - 1) + 2 * row * Halo::ROW_LENGTH, inputs);
#pragma unroll
      for (int r = 0; r < R; ++r)
        if (const int y = output_row(row, r); y >= 0) mma(sums[y], inputs, Own::weights(filters, r, Own::COUNT - 1));
    }
#pragma unroll
    for (int y = 0; y < TILE_HEIGHT; ++y) {
      if (Rows::position(y, R - 1) / SPREAD_Y != row) continue;  // This row was the last that `y` needs.
#pragma unroll
      for (int half = 0; half < 2; ++half)
        if (exists[half]) store<2>(staged[half] + y * TILE_WIDTH * SLOT, {sums[y][2 * half], sums[y][2 * half + 1]});
    }
  }
  if constexpr (PHASE + 1 < SPREAD_X) multiply<PHASE + 1>(shared, filters, lane);
}

// Runs the epilogue on the staged tile. With SUMS_PIXELS, it leaves the results there, and zeros beyond the image.
inline void write_tile(Shared& shared, const Tile& tile, const Epilogue& epilogue, const ChannelSums& sums,
                       float (&own_sums)[2 * V]) {
  constexpr int ROUNDS = ceil_div(SLOTS, DOWN), FETCHED = Epilogue::FETCHED + HAS_RELU_MASK + (SUMMED == WITH_PAIRED);
  constexpr int BATCH = ceil_div(ROUNDS, ceil_div(ROUNDS, FETCHED == 1 ? 4 : FETCHED ? 2 : 1));
  const Piece piece;
  if (!piece.exists()) return;
  const auto uniform = epilogue.uniform<V>(piece.channel);
#pragma unroll 1
  for (u32 first = piece.down; first < SLOTS; first += BATCH * DOWN) {
    int pixels[BATCH];
    Epilogue::Operands<V> operands[BATCH] = {};
    Vector<Out, V> paired[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 slot = first + i * DOWN, image = tile.image + (TILE_IMAGES > 1 ? slot / IMAGE_SLOTS : 0);
      const u32 y = tile.top + (TILE_IMAGES > 1 ? slot % IMAGE_SLOTS : slot) / TILE_WIDTH;
      const u32 x = tile.left + slot % TILE_WIDTH;
      const bool exists = slot < SLOTS && (IMAGES % TILE_IMAGES == 0 || image < IMAGES) &&
                          (P % TILE_HEIGHT == 0 || y < P) && (Q % TILE_WIDTH == 0 || x < Q);
      pixels[i] = exists ? (image * P + y) * Q + x : -1;
      if (exists)
        operands[i] = epilogue.fetch<V>(pixels[i], piece.channel), paired[i] = sums.fetch<V>(pixels[i], piece.channel);
    }
    const auto staged = [&](int i) -> Vector<In, V>& {
      return *reinterpret_cast<Vector<In, V>*>(&shared.staged[smaller<u32>(first + i * DOWN, SLOTS - 1)][piece.within]);
    };
    Vector<In, V> results[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (pixels[i] >= 0) results[i] = staged(i);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      float values[V];
#pragma unroll
      for (int j = 0; j < V; ++j) values[j] = results[i][j];
      const auto written =
          epilogue.write<V, !STARTS_FROM_BIAS>(pixels[i], piece.channel, values, operands[i], uniform, pixels[i] >= 0);
      if constexpr (SUMMED != NOTHING) ChannelSums::add(own_sums, written, operands[i], paired[i]);
      if (SUMS_PIXELS && first + i * DOWN < SLOTS) staged(i) = written;
    }
  }
}

// Writes this warp's partial sums of each staged image. An image has TILES_PER_IMAGE * STRIPS of them.
inline void sum_pixels(const Shared& shared, int number, const Lane& lane, float* partials) {
#pragma unroll 1
  for (int own = 0, image = Tile(number).image; own < TILE_IMAGES && image < IMAGES; ++own, ++image) {
    float sums[2] = {};
#pragma unroll
    for (int first = 0; first < IMAGE_SLOTS; first += 8 * STRIPS) {
      const u32 slot = first + 8 * lane.strip + lane.number / 4;
      if (first + 8 * STRIPS > IMAGE_SLOTS && slot >= IMAGE_SLOTS) continue;
      const auto pair = load<2>(&shared.staged[own * IMAGE_SLOTS + slot][lane.within + lane.number % 4 * 2]);
      sums[0] += pair[0], sums[1] += pair[1];
    }
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      for (float& sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    const i64 part = (i64(image) * TILES_PER_IMAGE + number % TILES_PER_IMAGE) * STRIPS + lane.strip;
    if (lane.number < 4) store(partials + part * PITCH + lane.channel + 2 * lane.number, sums);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void conv_groups_mma(
    const In* images, const float* table, const In* weights, const Epilogue epilogue, const ChannelSums sums,
    float* pixel_sums) {
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Lane lane;
  const auto start = [&] {
    grid_dependency_wait();
    shared.halo.fill(images, Tile(blockIdx.y));
  };
  if constexpr (!HAS_FIXED_FILTERS) start();
  const Filters filters(weights, epilogue, lane);  // Fixed ones can load while the previous kernel runs.
  if constexpr (HAS_FIXED_FILTERS) start();
  float own_sums[2 * V] = {};
#pragma unroll 1
  for (int number = blockIdx.y; number < TILES; number += gridDim.y) {
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();  // The halo is visible to all threads, and all have finished with the last staged tile.
    shared.halo.apply_prologue(table, Tile(number));
    if (lane.exists()) multiply(shared, filters, lane);
    __syncthreads();  // And the reverse.
    if (number + gridDim.y < TILES) shared.halo.fill(images, Tile(number + gridDim.y));
    write_tile(shared, Tile(number), epilogue, sums, own_sums);
    if constexpr (SUMS_PIXELS) {
      __syncthreads();
      if (lane.exists()) sum_pixels(shared, number, lane, pixel_sums);
    }
  }
  if constexpr (SUMMED != NOTHING) {
    float* scratch = reinterpret_cast<float*>(memory);
    __syncthreads();
    store(scratch + 2 * V * threadIdx.x, own_sums);
    __syncthreads();
    write_partial_sums<DOWN, SLAB, PITCH>(sums.partials, blockIdx.y, blockIdx.x * SLAB, scratch, threadIdx.x, THREADS);
  }
}
