// One block. Constants: THREADS.
#include "optimizer/gradient_norms.h"

extern "C" __global__ __launch_bounds__(THREADS) void gradient_scales(const GradientNorms norms) { norms.compute_scales(); }
