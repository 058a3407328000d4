// One block works out a tensor's LBFGS direction. Constants: THREADS, and CAPACITY, which is that of `lbfgs`.
#include "optimizer/lbfgs.h"

extern "C" __global__ __launch_bounds__(THREADS) void lbfgs_direction(const Lbfgs lbfgs, const Rule* rule,
                                                                      const ScheduledValues* scheduled) {
  double alphas[CAPACITY];
  lbfgs.find_direction(*rule, *scheduled, alphas);
}
