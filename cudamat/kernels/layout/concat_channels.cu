// Concatenates channel ranges of several images. Constants: In, PIXELS, V, PIECES, and ALIGNED, which says that no
// output vector straddles two ranges or two vectors of its source.
#include "common/epilogue.cuh"

// The output's channels [start, end) are copied from the source's channels that start at `first`.
struct Piece {
  const In* source;
  i64 pitch, first, start, end;
};
struct Pieces {
  Piece of[PIECES];
};

inline const In* locate(const Pieces& pieces, u32 pixel, int channel) {
  const In* found = nullptr;
#pragma unroll
  for (int i = 0; i < PIECES; ++i) {
    const Piece& piece = pieces.of[i];
    if (int(piece.start) <= channel && channel < int(piece.end))
      found = piece.source + (pixel * piece.pitch + piece.first + (channel - piece.start));
  }
  return found;
}

extern "C" __global__ void concat_channels(const Pieces pieces, const Epilogue epilogue) {
  grid_dependency_wait();
  const Item<PIXELS, V> item;
  if (!item.exists) return;
  float values[V];
  if constexpr (ALIGNED) {
    const In* from = locate(pieces, item.pixel, item.channel);
    const auto loaded = from ? load<V>(from) : Vector<In, V>{};
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = loaded[i];
  } else {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const In* from = locate(pieces, item.pixel, item.channel + i);
      values[i] = from ? widen(*from) : 0;
    }
  }
  epilogue.write(item.pixel, item.channel, values);
}
