// Computes softmax, loss, metric and gradient in one pass, with one block per sample. Units are numbered
// [channel][pixel], as in data files. The constants come from ops/losses.py.
#include "loss/losses.h"

// Without labels the order of the units does not matter, so threads take them in the order of the image's memory.
inline u32 unit_at(u32 index) { return LABELED ? index : index % CHANNELS * PIXELS + index / CHANNELS; }

struct Targets {
  const float* own;

  float operator[](int index) const { return own[unit_at(index)]; }
};

extern "C" __global__ __launch_bounds__(THREADS) void loss(const In* __restrict__ x, const float* __restrict__ targets,
                                                           In* output, Gradient* gradient, double* totals) {
  constexpr int UNITS = CHANNELS * PIXELS;
  const i64 row = blockIdx.x;
  const auto offset = [&](u32 unit) { return (row * PIXELS + unit % PIXELS) * PITCH + unit / PIXELS; };
  const auto emit_unit = [&](u32 unit, float y, float dx) {
    if constexpr (HAS_OUTPUT) output[offset(unit)] = narrow<In>(y);
    if constexpr (HAS_GRADIENT) gradient[offset(unit)] = narrow<Gradient>(dx);
  };
  for (int padding = UNITS + threadIdx.x; padding < PITCH * PIXELS; padding += THREADS) emit_unit(padding, 0, 0);
  sample_loss(
      {UNITS, SOFTMAX, LABELED, LOSS, METRIC, GRADIENT_SCALE, SMOOTHING, TOP_K, MARGIN},
      [&](int index) { return widen(x[offset(unit_at(index))]); }, Targets{targets + row * TARGET_PITCH},
      [&](int index, float y, float dx) { emit_unit(unit_at(index), y, dx); }, totals + TOTALS * row);
}
