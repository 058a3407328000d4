// Ops whose every result comes from the same pixel of their operands.
#include "layers.hpp"

void cpu::pointwise(const float* x, const Output& out) {
  parallel_for(out.pixels() * out.channels, 1, [&](i64 first, i64 last) {
    memcpy(out.data + first, x + first, (last - first) * sizeof(float));
    out.finish(first, last - first);
  });
}
