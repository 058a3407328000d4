// Writes each span's sum of squares to squares[span.tensor], with one block per span. Constant: THREADS.
#include "optimizer/gradient_norms.h"

extern "C" __global__ __launch_bounds__(THREADS) void gradient_squares(const Span* spans, const float* gradients,
                                                                       double* squares) {
  const double sum = sum_of_squares(gradients, spans[blockIdx.x]);
  if (threadIdx.x == 0) squares[spans[blockIdx.x].tensor] = sum;
}
