// Computes softmax, loss, metric and gradient in one pass, with PARTS blocks per sample. Several blocks write their
// sums to `parts`, for loss_totals.cu. Units are numbered [channel][pixel], as in data files. The constants come from
// ops/losses.py.
#include "loss/losses.h"

constexpr int UNITS = CHANNELS * PIXELS, PART_UNITS = ceil_div(UNITS, PARTS);
static_assert(PARTS == 1 || !(SOFTMAX || LABELED));

// Without labels the order of the units does not matter, so threads take them in the order of the image's memory.
inline u32 unit_at(u32 index) {
  if constexpr (PARTS > 1) index += blockIdx.y * PART_UNITS;
  return LABELED ? index : index % CHANNELS * PIXELS + index / CHANNELS;
}

struct Targets {
  const float* own;

  float operator[](int index) const { return own[unit_at(index)]; }
};

extern "C" __global__ __launch_bounds__(THREADS) void loss(const In* __restrict__ x, const float* __restrict__ targets,
                                                           In* output, Gradient* gradient, double* totals,
                                                           UnitSums* parts, const float* weights, const Mix* mix,
                                                           const float* loss_scale) {
  const i64 row = blockIdx.x;
  const auto offset = [&](u32 unit) { return (row * PIXELS + unit % PIXELS) * PITCH + unit / PIXELS; };
  const auto emit_unit = [&](u32 unit, float y, float dx) {
    if constexpr (HAS_OUTPUT) output[offset(unit)] = narrow<In>(y);
    if constexpr (HAS_GRADIENT) gradient[offset(unit)] = narrow<Gradient>(dx);
  };
  for (u32 padding = UNITS + blockIdx.y * THREADS + threadIdx.x; padding < PITCH * PIXELS; padding += PARTS * THREADS)
    emit_unit(padding, 0, 0);
  const int units = PARTS > 1 ? smaller<int>(PART_UNITS, UNITS - blockIdx.y * PART_UNITS) : UNITS;
  const auto targets_of = [&](u32 sample) { return Targets{targets + i64(sample) * TARGET_PITCH}; };
  const float gradient_scale = GRADIENT_SCALE * (HAS_LOSS_SCALE ? *loss_scale : 1);
  sample_loss(
      {units, SOFTMAX, LABELED, LOSS, METRIC, gradient_scale, SMOOTHING, TOP_K, MARGIN, MIXED, WEIGHTS > 0},
      [&](int index) { return widen(x[offset(unit_at(index))]); },
      MixedTargets<Targets>(targets_of, blockIdx.x, gridDim.x, MIXED ? mix : nullptr),
      [&](int index) { return weights[unit_at(index) / (UNITS / larger(WEIGHTS, 1))]; },
      [&](int index, float y, float dx) { emit_unit(unit_at(index), y, dx); }, totals + TOTALS * row,
      PARTS > 1 ? parts + row * PARTS + blockIdx.y : nullptr);
}
