// Computes a tensor's L-BFGS direction in one block. Constants: THREADS, and CAPACITY, which equals lbfgs.capacity.
#include "optimizer/lbfgs.h"

extern "C" __global__ __launch_bounds__(THREADS) void lbfgs_direction(const Lbfgs lbfgs, const Rule* rule,
                                                                      const ScheduledValues* scheduled) {
  double alphas[CAPACITY];
  lbfgs.find_direction(*rule, *scheduled, alphas);
}
