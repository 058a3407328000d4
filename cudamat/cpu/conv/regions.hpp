// Splits a convolution's output into regions, within which the same filter taps lie inside the source.
#pragma once
#include <algorithm>
#include <vector>

#include "conv/indirect_gemm.hpp"

using Table = std::vector<Offsets>;

// A region along one axis. A position and a tap read the source at the sum of their `a`; `other` is their own index.
struct Band {
  Table positions, taps;

  // Returns the first of the positions whose index is at least `index`.
  Table::const_iterator from(i64 index) const {
    if (index <= positions.front().other) return positions.begin();
    if (index > positions.back().other) return positions.end();
    return std::partition_point(positions.begin(), positions.end(), [=](Offsets each) { return each.other < index; });
  }
};

struct Axis {
  int taps, stride, padding, dilation;
};

// Returns the bands of one axis. The longest comes first, since it reads memory in an order that the processor
// prefetches.
inline std::vector<Band> bands_along(Axis axis, i64 source_size, i64 result_size, bool is_backward) {
  std::vector<Band> bands;
  Table taps;
  for (i64 position = 0; position < result_size; ++position) {
    taps.clear();
    for (i64 tap = 0; tap < axis.taps; ++tap) {
      const i64 shift = tap * axis.dilation - axis.padding;
      if (is_backward && (position - shift) % axis.stride) continue;
      const i64 source = is_backward ? (position - shift) / axis.stride : position * axis.stride + shift;
      if (source >= 0 && source < source_size) taps.push_back({source, tap});
    }
    const i64 origin = taps.empty() ? 0 : taps[0].a;
    for (Offsets& tap : taps) tap.a -= origin;
    auto band = std::find_if(bands.begin(), bands.end(), [&](const Band& known) { return known.taps == taps; });
    if (band == bands.end()) band = bands.insert(band, {{}, taps});
    band->positions.push_back({origin, position});
  }
  const auto is_shorter = [](const Band& a, const Band& b) { return a.positions.size() < b.positions.size(); };
  std::iter_swap(bands.begin(), std::max_element(bands.begin(), bands.end(), is_shorter));
  return bands;
}
