// Runs adder_correction.h with one block per tap of each filter. Constants: THREADS and SCALE.
#include "conv/adder_correction.h"

extern "C" __global__ __launch_bounds__(THREADS) void adder_correction(const AdderCorrection correction) {
  const u32 taps = correction.r * correction.s;
  correction.correct(blockIdx.x / taps, blockIdx.x % taps, SCALE);
}
