// The weight gradient of a halo convolution (see halo.cuh). Each block keeps a whole partial gradient in registers, and
// writes its own ROWS rows at the end. The warps form a grid: its WARPS_ACROSS columns split the filter's units, each
// for all BM filters, and its rows split the points.
#include "conv/halo.cuh"

constexpr int WARPS_DOWN = THREADS / 32 / WARPS_ACROSS, OWN_STEPS = ceil_div(STEPS, WARPS_ACROSS);

struct Stage {
  static constexpr int POINTS = ceil_div(BAND_POINTS, 16) * 16, PITCH = BM + 8;
  Halo halo;
  alignas(16) In dy[POINTS][PITCH];

  void fill(const In* image, const In* gradient, const Band& band) {
    constexpr int V = DY_PITCH % 8 ? 4 : 8;
    halo.fill(image, band);
#pragma unroll 4
    for (u32 i = threadIdx.x; i < POINTS * (BM / V); i += THREADS) {
      const u32 point = i / (BM / V), filter = i % (BM / V) * V;
      const bool exists = (point < band.points) & (filter < DY_PITCH);
      const i64 offset = i64(band.first_point + point) * DY_PITCH + filter;
      cp_async<V, THROUGH_L1>(&dy[point][filter], gradient, {offset, exists});
    }
  }
};

using Sums = float[BM / 16][OWN_STEPS][8];

// The partial sums of each row of warps.
struct WarpPartials {
  alignas(16) float of[WARPS_DOWN][BM][WARPS_ACROSS * OWN_STEPS * 16 + 8];

  void put(const Sums& sums, int down, int first_step) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < BM / 16; ++i)
#pragma unroll
      for (int j = 0; j < OWN_STEPS; ++j)
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
          store<2>(&of[down][16 * i + pair % 2 * 8 + lane / 4][16 * (first_step + j) + pair / 2 * 8 + lane % 4 * 2],
                   {sums[i][j][2 * pair], sums[i][j][2 * pair + 1]});
  }

  void write(const Epilogue& epilogue) const {
    for (u32 i = threadIdx.x; i < ROWS * 2 * UNITS; i += THREADS) {
      const u32 row = i / (2 * UNITS), element = i % (2 * UNITS) * 4, column = filter_index(element);
      float total[4] = {};
#pragma unroll
      for (int down = 0; down < WARPS_DOWN; ++down) {
        const auto partial = load<4>(&of[down][row][element]);
#pragma unroll
        for (int j = 0; j < 4; ++j) total[j] += partial[j];
      }
      const OutputPosition at = output_position(blockIdx.x * ROWS + row, column);
      if (column < COLUMNS) epilogue.write(at.pixel, at.channel, total);
    }
  }
};
static_assert(larger(sizeof(Stage) * STAGES, sizeof(WarpPartials)) == SHARED_BYTES);

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void conv_halo_weights(const In* image, const In* dy,
                                                                                         const Epilogue epilogue) {
  extern __shared__ __align__(16) char memory[];
  Stage* stages = reinterpret_cast<Stage*>(memory);
  const int lane = threadIdx.x % 32, down = threadIdx.x / 32 / WARPS_ACROSS, half = lane / 8 % 2;
  const int first_step = threadIdx.x / 32 % WARPS_ACROSS * OWN_STEPS, own_point = lane / 16 * 8 + lane % 8;
  u32 units[OWN_STEPS];
#pragma unroll
  for (int j = 0; j < OWN_STEPS; ++j) units[j] = unit_offset(2 * (first_step + j) + lane / 16);
  Sums sums = {};
  const auto use = [&](int number, const Band& band) {
    const Stage& stage = stages[number];
#pragma unroll 2
    for (int first = 16 * down; first < band.points; first += 16 * WARPS_DOWN) {
      const u32 window = shared_address(&stage.halo) + point_offset(first + lane % 16);
      u32 a[BM / 16][4], b[4];
#pragma unroll
      for (int i = 0; i < BM / 16; ++i)
        load_matrices<true>(shared_address(&stage.dy[first + own_point][16 * i + 8 * half]), a[i]);
#pragma unroll
      for (int j = 0; j < OWN_STEPS; ++j) {
        load_matrices<true>(window + units[j], b);
#pragma unroll
        for (int i = 0; i < BM / 16; ++i) multiply_fragments(sums[i][j], a[i], b);
      }
    }
  };
  grid_dependency_wait();
  for_each_band([&](int number, const Band& band) { stages[number].fill(image, dy, band); }, [] {}, use);
  WarpPartials& partials = *reinterpret_cast<WarpPartials*>(memory);
  partials.put(sums, down, first_step);
  __syncthreads();
  partials.write(epilogue);
}
