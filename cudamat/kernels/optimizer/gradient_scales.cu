// One block. Constants: THREADS.
#include "gradient_norms.h"

extern "C" __global__ __launch_bounds__(THREADS) void settle_gradients(const GradientNorms norms) { norms.settle(); }
