// Computes each pixel's softmax, cross-entropy and gradient from one read of its logits. A block has one of a sample's
// PARTS, and writes its COLUMNS sums for pixel_loss_totals.cu. LANES adjacent threads share a pixel, and keep its
// logits in registers. The constants come from ops/pixel_loss.py.
#include "loss/pixel_loss.h"

constexpr int V = 4, VECTORS = PITCH / V, OWN_VECTORS = ceil_div(VECTORS, LANES), PART_PIXELS = ceil_div(PIXELS, PARTS);
constexpr bool HAS_IOU = COLUMNS > FIRST_CLASS_COLUMN;

struct PixelLanes {
  template <class T, class Combine> static T reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2)
      value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
  }
  static float sum(float x) {
    return reduce(x, [](float a, float b) { return a + b; });
  }
  static float max(float x) {
    return reduce(x, [](float a, float b) { return larger(a, b); });
  }
  static int min(int x) {
    return reduce(x, [](int a, int b) { return smaller(a, b); });
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void pixel_loss(const In* __restrict__ x,
                                                                 const float* __restrict__ targets,
                                                                 const float* __restrict__ class_weights,
                                                                 const float* __restrict__ loss_scale,
                                                                 Gradient* __restrict__ gradient, float* parts) {
  __shared__ u32 overlaps[COLUMNS];  // These are integers, so the order of the atomic sums does not matter.
  for (int column = threadIdx.x; column < COLUMNS; column += THREADS) overlaps[column] = 0;
  __syncthreads();

  const float gradient_scale = GRADIENT_SCALE * (HAS_LOSS_SCALE ? *loss_scale : 1);
  const PixelLossConfig config{CLASSES, gradient_scale, SMOOTHING, WEIGHTED ? class_weights : nullptr};
  const i64 sample = blockIdx.x;
  const int lane = threadIdx.x % LANES, first = blockIdx.y * PART_PIXELS, end = smaller(first + PART_PIXELS, PIXELS);
  float loss = 0, correct = 0, counted = 0;
  for (int start = first; start < end; start += THREADS / LANES) {
    // Spare threads repeat the last pixel, so that they take part in shuffles.
    const int wanted = start + threadIdx.x / LANES, pixel = smaller(wanted, end - 1);
    const i64 offset = (sample * PIXELS + pixel) * PITCH;
    float values[OWN_VECTORS][V];
#pragma unroll
    for (int k = 0; k < OWN_VECTORS; ++k) {
      const int vector = k * LANES + lane;
      const auto logits = load<V>(x + offset + smaller(vector, VECTORS - 1) * V);
#pragma unroll
      for (int i = 0; i < V; ++i) values[k][i] = vector * V + i < CLASSES ? logits[i] : 0;
    }
    const PixelScore score = score_pixel(config, targets[sample * TARGET_PITCH + pixel], PixelLanes{}, [&](auto visit) {
#pragma unroll
      for (int i = 0; i < OWN_VECTORS * V; ++i)
        if (const int c = (i / V * LANES + lane) * V + i % V; c < CLASSES) visit(c, values[i / V][i % V]);
    });
    if constexpr (HAS_GRADIENT) {
#pragma unroll
      for (int k = 0; k < OWN_VECTORS; ++k)
        if (const int vector = k * LANES + lane; wanted < end && vector < VECTORS)
          store<V>(gradient + offset + vector * V, values[k]);
    }
    if (wanted < end && lane == 0 && score.counts) {
      loss += score.loss, correct += score.predicted == score.label, counted += 1;
      if constexpr (HAS_IOU) count_overlap(score, CLASSES, [&](int column) { atomicAdd(overlaps + column, 1u); });
    }
  }

  const auto sum = [](float own) { return block_reduce<THREADS>(own, [](float a, float b) { return a + b; }); };
  loss = sum(loss), correct = sum(correct), counted = sum(counted);
  __syncthreads();
  float* part = parts + (sample * PARTS + blockIdx.y) * COLUMNS;
  if (threadIdx.x == 0)
    part[LOSS_COLUMN] = loss, part[CORRECT_COLUMN] = correct, part[FINITE_COLUMN] = 0, part[COUNTED_COLUMN] = counted;
  for (int column = FIRST_CLASS_COLUMN + threadIdx.x; column < COLUMNS; column += THREADS)
    part[column] = overlaps[column];
}
