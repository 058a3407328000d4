// The forward pass or input gradient of a halo convolution (see halo.cuh), with all the filters in shared memory. A
// warp computes STRIPS strips of 16 points by all BN columns at a time. With one stage, a block has only one band.
#include "conv/halo.cuh"
#include "norm/channel_sums.cuh"

// The filters are permuted so that each lane's accumulators are V adjacent channels of every span of 4 * V.
constexpr int V = BN % 32 ? 4 : 8, SPAN = 4 * V, SPANS = BN / SPAN, WARPS = THREADS / 32;
inline int position_of(u32 channel) {
  return channel / SPAN * SPAN + channel % V / 2 * 8 + channel % SPAN / V * 2 + channel % 2;
}

struct Filters {
  static constexpr int DEPTH = 16 * STEPS, LINES = B_TRANSPOSED ? DEPTH : BN, PITCH = (B_TRANSPOSED ? BN : DEPTH) + 8;
  alignas(16) In lines[LINES][PITCH];

  // Every block reads the same few cache lines at once, so plain loads are faster than copies that bypass L1.
  void fill(const In* filters) {
    if constexpr (B_TRANSPOSED) {
#pragma unroll 5
      for (u32 i = threadIdx.x; i < DEPTH * (BN / V); i += THREADS) {
        const u32 element = i / (BN / V), channel = i % (BN / V) * V;
        const auto pairs = load_or_zeros<V>(filters, flipped_filter_element(filter_index(element), channel));
#pragma unroll
        for (int j = 0; j < V / 2; ++j)
          *reinterpret_cast<u32*>(&lines[element][position_of(channel) + 8 * j]) = pairs.word[j];
      }
    } else {
      constexpr int RUN = HAS_FOUR_CHANNELS ? 4 : 8;
#pragma unroll 5
      for (u32 i = threadIdx.x; i < BN * (DEPTH / RUN); i += THREADS) {
        const u32 filter = i / (DEPTH / RUN), element = i % (DEPTH / RUN) * RUN;
        *reinterpret_cast<Vector<In, RUN>*>(&lines[position_of(filter)][element]) =
            load_or_zeros<RUN>(filters, matrix_element<FILTERS, TAPS * C>(filter, filter_index(element)));
      }
    }
  }

  void load_fragment(int column, int depth, u32 (&fragment)[4]) const {
    const int lane = threadIdx.x % 32;
    const In* own =
        B_TRANSPOSED ? &lines[lane % 16][lane / 16 * 8] : &lines[lane / 16 * 8 + lane % 8][lane / 8 % 2 * 8];
    const int offset = B_TRANSPOSED ? depth * PITCH + column : column * PITCH + depth;
    load_matrices<B_TRANSPOSED>(shared_address(own) + 2 * offset, fragment);
  }
};

struct Shared {
  Filters filters;
  Halo halos[STAGES];
};
static_assert(larger<int>(sizeof(Shared), WARPS * 2 * BN * sizeof(float)) == SHARED_BYTES);

inline void multiply_strips(const Halo& halo, const Filters& filters, int first,
                            float (&accumulators)[STRIPS][BN / 2]) {
  const int lane = threadIdx.x % 32;
  u32 windows[STRIPS];
#pragma unroll
  for (int i = 0; i < STRIPS; ++i) windows[i] = shared_address(&halo) + point_offset(first + 16 * i + lane % 16);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const u32 unit = unit_offset(2 * step), gap = lane / 16 * (unit_offset(2 * step + 1) - unit);
    u32 a[STRIPS][4], b[4];
#pragma unroll
    for (int i = 0; i < STRIPS; ++i) load_matrices<false>(windows[i] + gap + unit, a[i]);
#pragma unroll
    for (int column = 0; column < BN; column += 16) {
      filters.load_fragment(column, 16 * step, b);
#pragma unroll
      for (int i = 0; i < STRIPS; ++i) multiply_fragments(accumulators[i] + column / 2, a[i], b);
    }
  }
}

// Calls `visit(row, span, position, exists)` for each vector that this lane holds of the strips from point `first` on.
template <class Visit> inline void for_each_own(const Band& band, int first, Visit visit) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int row = 0; row < 2 * STRIPS; ++row)
#pragma unroll
    for (int span = 0; span < SPANS; ++span) {
      const int point = first + 8 * row + lane / 4, column = span * SPAN + lane % 4 * V;
      const bool is_whole = P % BAND == 0 && BAND_POINTS % (16 * STRIPS) == 0;
      const bool exists = (is_whole || point < band.points) && ((span + 1) * SPAN <= COLUMNS || column < COLUMNS);
      visit(row, span, output_position(band.first_point + point, column), exists);
    }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void conv_halo(const In* image, const In* filters,
                                                                                 const Epilogue epilogue,
                                                                                 const ChannelSums sums) {
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  float own_sums[SPANS][2 * V] = {};
  const auto use = [&](int stage, const Band& band) {
#pragma unroll 1
    for (int first = threadIdx.x / 32 * 16 * STRIPS; first < band.points; first += WARPS * 16 * STRIPS) {
      Epilogue::Operands<V> operands[2 * STRIPS][SPANS] = {};
      Vector<Out, V> paired[2 * STRIPS][SPANS] = {};
      for_each_own(band, first, [&](int row, int span, OutputPosition at, bool exists) {
        if (!exists) return;
        operands[row][span] = epilogue.fetch<V>(at.pixel, at.channel);
        paired[row][span] = sums.fetch<V>(at.pixel, at.channel);
      });
      float accumulators[STRIPS][BN / 2] = {};
      multiply_strips(shared.halos[stage], shared.filters, first, accumulators);
      Epilogue::Coefficients<V> uniform[SPANS];
#pragma unroll
      for (int span = 0; span < SPANS; ++span)
        uniform[span] = epilogue.uniform<V>(smaller<u32>(span * SPAN + threadIdx.x % 4 * V, COLUMNS - V));
      for_each_own(band, first, [&](int row, int span, OutputPosition at, bool exists) {
        float values[V];
#pragma unroll
        for (int i = 0; i < V; ++i)
          values[i] = accumulators[row / 2][span * SPAN / 2 + i / 2 * 4 + row % 2 * 2 + i % 2];
        const auto written = epilogue.write(at.pixel, at.channel, values, operands[row][span], uniform[span], exists);
        ChannelSums::add(own_sums[span], written, operands[row][span], paired[row][span]);
      });
    }
  };
  grid_dependency_wait();
  for_each_band([&](int stage, const Band& band) { shared.halos[stage].fill(image, band); },
                [&] { shared.filters.fill(filters); }, use);
  if constexpr (SUMMED != NOTHING) {
    float* scratch = reinterpret_cast<float*>(memory);
    share_fragment_sums(own_sums, scratch + 2 * (threadIdx.x / 32 * BN + threadIdx.x % 4 * V));
    write_partial_sums<WARPS, BN, OUT_PITCH>(sums.partials, blockIdx.x, 0, scratch, threadIdx.x, THREADS);
  }
}
