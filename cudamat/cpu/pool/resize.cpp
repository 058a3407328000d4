// The CPU's counterpart of kernels/pool/resize.cu. It blends the source's rows into one line, and then that line's
// pixels.
#include <algorithm>

#include "common/registry.hpp"

namespace {

// Overwrites `out` with the weighted sum of `taps` consecutive runs of `length` values. A weight of 0 skips its run.
inline void blend(const float* __restrict__ runs, const float* weights, int taps, i64 length, float* __restrict__ out) {
  const float leading = weights[0];
  if (leading == 0) std::fill_n(out, length, 0.f);
  else
    for (i64 i = 0; i < length; ++i) out[i] = leading * runs[i];
  for (int tap = 1; tap < taps; ++tap)
    if (const float weight = weights[tap]; weight != 0)
      for (i64 i = 0; i < length; ++i) out[i] += weight * runs[tap * length + i];
}

void resize(const Constants& constants, const Output& out, const float* x, const int* starts, const float* weights) {
  const i64 height = constants.at("H"), channels = out.channels, source_line = i64(constants.at("W")) * channels;
  const int row_taps = constants.at("R"), column_taps = constants.at("S");
  const float* column_weights = weights + i64(out.height) * row_taps;
  const i64 line = out.width * channels, cost = (source_line * row_taps + line * column_taps) / 4 + 4 * out.width;
  parallel_for(i64(out.count) * out.height, cost, [&](i64 first, i64 last) {
    float* blended = scratch(source_line);
    for (i64 row = first; row < last; ++row) {
      const i64 p = row % out.height;
      const float* source = x + (row / out.height * height + starts[p]) * source_line;
      if (row_taps > 1 || weights[p] != 1) {
        blend(source, weights + p * row_taps, row_taps, source_line, blended);
        source = blended;
      }
      for (i64 q = 0; q < out.width; ++q)
        blend(source + starts[out.height + q] * channels, column_weights + q * column_taps, column_taps, channels,
              out.data + row * line + q * channels);
      out.finish(row * line, line);
    }
  });
}
REGISTER_LOOP(resize);

}  // namespace
