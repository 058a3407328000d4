// A block for each filter. Constants: THREADS and SCALE.
#include "adder_correction.h"

extern "C" __global__ __launch_bounds__(THREADS) void adder_correction(const AdderCorrection correction) {
  correction.correct(blockIdx.x, SCALE);
}
