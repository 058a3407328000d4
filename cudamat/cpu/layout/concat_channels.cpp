// Concatenates ranges of channels.
#include "layout/layout.hpp"

void cpu::assemble(const std::vector<Piece>& pieces, const Output& out) {
  parallel_for(out.pixels(), out.channels, [&](i64 first, i64 last) {
    for (i64 pixel = first; pixel < last; ++pixel) {
      float* to = out.data + pixel * out.channels;
      for (const Piece& piece : pieces) {
        const size_t bytes = piece.count * sizeof(float);
        if (piece.source) memcpy(to, piece.source + pixel * piece.source_channels + piece.first, bytes);
        else memset(to, 0, bytes);
        to += piece.count;
      }
      out.finish(pixel * out.channels, out.channels);
    }
  });
}
