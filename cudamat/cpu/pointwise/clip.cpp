// The loop around kernels/pointwise/clip.h. `dy` is null in the forward pass.
#include "common/registry.hpp"
#include "pointwise/clip.h"

static void clip(const Constants& constants, const Output& out, const float* x, const float* dy) {
  const Clip bounds(constants.at("LOW_BITS"), constants.at("HIGH_BITS"));
  parallel_for(out.pixels() * out.channels, 1, [&](i64 first, i64 last) {
    for (i64 i = first; i < last; ++i) out.data[i] = dy ? bounds.backward(x[i], dy[i]) : bounds.forward(x[i]);
    out.finish(first, last - first);
  });
}
REGISTER_LOOP(clip);
