// Computes each tensor's gradient scale from the sums of squares, in one block. Constant: THREADS.
#include "optimizer/gradient_norms.h"

extern "C" __global__ __launch_bounds__(THREADS) void gradient_scales(const GradientNorms norms) {
  norms.compute_scales();
}
