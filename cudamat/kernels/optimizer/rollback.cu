// Saves or restores the state that a skipped step must not change, with one block per span. Constants: THREADS, and
// Rounded, which is float if the buffer has no 16-bit copy.
#include "optimizer/loss_scale.h"

extern "C" __global__ __launch_bounds__(THREADS) void rollback(const Rollback state, Rounded* rounded) {
  state.copy(blockIdx.x, [&](i64 i) {
    if constexpr (!is_same<Rounded, float>) rounded[i] = narrow<Rounded>(__uint_as_float(state.live[i]));
  });
}
