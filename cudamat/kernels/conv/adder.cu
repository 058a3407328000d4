// An adder layer's forward pass or input gradient, over the windows of implicit_gemm.cuh. The filters are float32. A
// thread holds EACH rows of BN columns in registers and reads its own windows. The block keeps STAGE steps of the
// filters in shared memory.
//
// Constants: those above, THREADS, the GEMM's, and CLIPS_EXACTLY. Without CLIPS_EXACTLY, a difference d is clipped as 2
// * saturate((d + 1) / 2) - 1.
#include "conv/implicit_gemm.cuh"

constexpr int V = C % 8 ? 4 : 8, STEPS = TAPS * C / V;
constexpr bool IS_HALVED = MODE == INPUT_GRADIENT && !CLIPS_EXACTLY;

inline float clip_to_one(float x) {
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f32 %0, %0, 0f3F800000;" : "+f"(x));
  return x;
#else
  return fminf(fmaxf(x, -1), 1);
#endif
}

// Copies STAGE steps of the filters to `staged`, laid out as [depth][column].
inline void stage_filters(const float* filters, int first, int column, float* staged) {
#pragma unroll 6
  for (int item = threadIdx.x; item < STAGE * V * BN / 4; item += THREADS) {
    if constexpr (MODE == FORWARD) {
      const int index = item / BN * 4, own = item % BN;
      const auto four = load_or_zeros<4>(filters, matrix_element<FILTERS, TAPS * C>(column + own, first + index));
#pragma unroll
      for (int i = 0; i < 4; ++i) staged[(index + i) * BN + own] = four[i];
    } else {
      const auto four =
          load_or_zeros<4>(filters, flipped_filter_element(first + item * 4 / BN, column + item * 4 % BN));
      const auto transformed = [&](int i) { return IS_HALVED ? 0.5f * four[i] + 0.5f : four[i]; };
      store(staged + 4 * item, {transformed(0), transformed(1), transformed(2), transformed(3)});
    }
  }
}

// `x` is the layer's input, which only the input gradient reads.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void adder(const In* image, const float* filters,
                                                                             const In* x, const Epilogue epilogue) {
  __shared__ __align__(16) float staged[STAGE * V * BN];
  grid_dependency_wait();
  const Tile<COLUMNS, 1> tile(blockIdx.x);
  const auto row_of = [&](int i) { return tile.row + i * THREADS + threadIdx.x; };
  const auto has_columns = [&](int from) { return COLUMNS % BN == 0 || tile.column + from < COLUMNS; };
  float sums[EACH][BN] = {}, totals[EACH] = {}, own[EACH][BN] = {};
  Corner corners[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const u32 row = smaller<u32>(row_of(i), ROWS - 1);
    corners[i] = window_corner(row);
#pragma unroll
    for (int j = 0; j < BN; j += OUT_VECTOR) {
      if (MODE == FORWARD || !has_columns(j)) continue;
      const auto loaded = load<OUT_VECTOR>(x + i64(output_position(row, 0).pixel) * COLUMNS + tile.column + j);
#pragma unroll
      for (int k = 0; k < OUT_VECTOR; ++k) own[i][j + k] = IS_HALVED ? 0.5f * loaded[k] : loaded[k];
    }
  }

  Vector<In, V> next[EACH];
  const auto fetch = [&](u32 step) {
    const u32 tap = step / (C / V), channel = step % (C / V) * V;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const u32 y = corners[i].y + tap / S, across = corners[i].x + tap % S;
      const i64 offset = i64((corners[i].image * H + y) * W + across) * C + channel;
      next[i] = load_or_zeros<V>(image, {offset, bool((y < H) & (across < W) & (step < STEPS))});
    }
  };
  fetch(0);
  for (int first = 0; first < STEPS; first += STAGE) {
    if (first) __syncthreads();
    stage_filters(filters, first * V, tile.column, staged);
    __syncthreads();
#pragma unroll 1
    for (int step = 0; step < smaller(STAGE, STEPS - first); ++step) {
      Vector<In, V> patches[EACH];
#pragma unroll
      for (int i = 0; i < EACH; ++i) patches[i] = next[i];
      fetch(first + step + 1);
#pragma unroll
      for (int k = 0; k < V; ++k) {
        const auto weights = load<BN>(staged + (step * V + k) * BN);
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
          const float value = patches[i][k];
          if constexpr (IS_HALVED) totals[i] += value;
#pragma unroll
          for (int j = 0; j < BN; ++j) {
            if constexpr (MODE == FORWARD) sums[i][j] -= fabsf(value - weights[j]);
            else if constexpr (IS_HALVED) sums[i][j] += value * __saturatef(weights[j] - own[i][j]);
            else sums[i][j] += value * clip_to_one(weights[j] - own[i][j]);
          }
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < EACH; ++i)
#pragma unroll
    for (int j = 0; j < BN; j += OUT_VECTOR) {
      if (row_of(i) >= ROWS || !has_columns(j)) continue;
      float values[OUT_VECTOR];
#pragma unroll
      for (int k = 0; k < OUT_VECTOR; ++k) values[k] = IS_HALVED ? 2 * sums[i][j + k] - totals[i] : sums[i][j + k];
      epilogue.write(output_position(row_of(i), 0).pixel, tile.column + j, values);
    }
}
