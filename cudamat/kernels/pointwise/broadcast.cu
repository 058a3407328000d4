// Computes a TERM of four operands at each element of IMAGES x HEIGHT x WIDTH x CHANNELS, and reduces the terms along
// REDUCED_AXES by COMBINE. Operand `a` has the type A and the axes A_AXES, and is broadcast along the others.
//
// LANES threads share each vector of the output, whose frames are OUT_HEIGHT x OUT_WIDTH. With PARTS > 1, it holds that
// many partial results along one reduced axis. Other constants: PITCH, PIXELS, V and THREADS.
#include "common/epilogue.cuh"
#include "pointwise/terms.h"

constexpr int extent_if(int axes, int axis, int extent) { return axes & axis ? extent : 1; }

constexpr bool FOLDS_CHANNELS = REDUCED_AXES & CHANNEL_AXIS;
constexpr int OUT_VECTORS = FOLDS_CHANNELS ? 1 : PITCH / V, REDUCED_VECTORS = FOLDS_CHANNELS ? PITCH / V : 1;
constexpr int REDUCED_HEIGHT = extent_if(REDUCED_AXES, HEIGHT_AXIS, HEIGHT);
constexpr int REDUCED_WIDTH = extent_if(REDUCED_AXES, WIDTH_AXIS, WIDTH);
constexpr i64 RESULTS = i64(PIXELS) * OUT_VECTORS;
constexpr i64 TERMS =
    i64(extent_if(REDUCED_AXES, IMAGE_AXIS, IMAGES)) * REDUCED_HEIGHT * REDUCED_WIDTH * REDUCED_VECTORS;
// A result's threads are this far apart, so that neighboring threads read neighboring channels.
constexpr int LANE_STRIDE = FOLDS_CHANNELS ? 1 : THREADS / LANES;

struct Position {
  u32 image, y, x, channel;
};

template <int HIGH, int WIDE, int VECTORS, class Number> inline Position position_of(Number vector) {
  const u32 pixel = vector / VECTORS;
  return {pixel / WIDE / HIGH, pixel / WIDE % HIGH, pixel % WIDE, u32(vector % VECTORS) * V};
}

// Reads V channels of an operand. One that has no channel axis has one channel, and so the pitch 4.
template <int AXES, class T> inline void read(const T* operand, Position at, float (&values)[V]) {
  u32 pixel = AXES & IMAGE_AXIS ? at.image : 0;
  if (AXES & HEIGHT_AXIS) pixel = pixel * HEIGHT + at.y;
  if (AXES & WIDTH_AXIS) pixel = pixel * WIDTH + at.x;
  if constexpr (AXES & CHANNEL_AXIS) {
    const auto loaded = load<V>(operand + i64(pixel) * PITCH + at.channel);
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = loaded[i];
  } else {
    const float loaded = widen(operand[i64(pixel) * 4]);
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = loaded;
  }
}

inline float combine(float total, float term) { return combined(Combine(COMBINE), total, term); }

// Combines the values of a result's threads in a fixed order, and leaves them with its first thread.
template <int COUNT> inline void combine_lanes(float (&values)[COUNT]) {
  constexpr int SPAN = LANE_STRIDE * LANES, STEP = larger(LANE_STRIDE, 32);
#pragma unroll
  for (int distance = LANE_STRIDE; distance < smaller(SPAN, 32); distance *= 2) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = combine(values[i], __shfl_xor_sync(ALL_LANES, values[i], distance));
  }
  if constexpr (SPAN > STEP) {
    __shared__ float of_thread[COUNT][THREADS];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) of_thread[i][threadIdx.x] = values[i];
    __syncthreads();
    if (threadIdx.x % SPAN >= LANE_STRIDE) return;
#pragma unroll
    for (int other = STEP; other < SPAN; other += STEP) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) values[i] = combine(values[i], of_thread[i][threadIdx.x + other]);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void broadcast(const A* a, const B* b, const C* c, const D* d,
                                                                const Epilogue epilogue) {
  grid_dependency_wait();
  const auto terms_at = [&](Position at, float (&terms)[V]) {
    float as[V], bs[V], cs[V], ds[V];
    read<A_AXES>(a, at, as), read<B_AXES>(b, at, bs), read<C_AXES>(c, at, cs), read<D_AXES>(d, at, ds);
#pragma unroll
    for (int i = 0; i < V; ++i) terms[i] = term_of(Term(TERM), as[i], bs[i], cs[i], ds[i]);
  };
  const u32 lane = threadIdx.x / LANE_STRIDE % LANES;
  const auto result = Count<RESULTS + THREADS>(blockIdx.x) * (THREADS / LANES) +
                      (FOLDS_CHANNELS ? threadIdx.x / LANES : threadIdx.x % LANE_STRIDE);
  const Position own = position_of<OUT_HEIGHT, OUT_WIDTH, OUT_VECTORS>(result);
  const u32 pixel = result / OUT_VECTORS;
  float values[V];
  if constexpr (REDUCED_AXES == 0) {
    if (result >= RESULTS) return;
    terms_at(own, values);
    epilogue.write(pixel, own.channel, values);
  } else {
    constexpr bool OVER_IMAGES = REDUCED_AXES & IMAGE_AXIS, OVER_Y = REDUCED_AXES & HEIGHT_AXIS;
    constexpr bool OVER_X = REDUCED_AXES & WIDTH_AXIS;
    const u32 part = (OVER_IMAGES ? own.image : 0) + (OVER_Y ? own.y : 0) + (OVER_X ? own.x : 0);
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = identity_of(Combine(COMBINE));
    // A spare thread has no terms, but must take part in the shuffles.
    Count<TERMS + PARTS * LANES> index = result < RESULTS ? part * LANES + lane : TERMS;
#pragma unroll 4
    for (; index < TERMS; index += PARTS * LANES) {
      const Position at = position_of<REDUCED_HEIGHT, REDUCED_WIDTH, REDUCED_VECTORS>(index);
      float terms[V];
      terms_at(
          {OVER_IMAGES ? at.image : own.image, OVER_Y ? at.y : own.y, OVER_X ? at.x : own.x, at.channel + own.channel},
          terms);
#pragma unroll
      for (int i = 0; i < V; ++i)
        if (!FOLDS_CHANNELS || CHANNELS == PITCH || at.channel + i < CHANNELS) values[i] = combine(values[i], terms[i]);
    }
    if constexpr (FOLDS_CHANNELS) {
      float total[1] = {values[0]};
#pragma unroll
      for (int i = 1; i < V; ++i) total[0] = combine(total[0], values[i]);
      combine_lanes(total);
      float padded[4] = {total[0]};
      if (result < RESULTS && lane == 0) epilogue.write(pixel, 0, padded);
    } else {
      combine_lanes(values);
      if (result < RESULTS && lane == 0) epilogue.write(pixel, own.channel, values);
    }
  }
}
