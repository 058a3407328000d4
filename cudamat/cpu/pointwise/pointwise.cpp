// Ops whose every result comes from the same pixel of their operands.
#include "common/layers.hpp"

void cpu::pointwise(const float* x, const Output& out) {
  parallel_for(out.pixels() * out.channels, 1, [&](i64 first, i64 last) {
    memcpy(out.data + first, x + first, (last - first) * sizeof(float));
    out.finish(first, last - first);
  });
}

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

void cpu::gaussian_dropout(GaussianDropout dropout, const float* x, const float* dy, const Output& out) {
  parallel_for(out.pixels(), 30 * out.channels, [&](i64 first, i64 last) {
    for (i64 pixel = first; pixel < last; ++pixel) {
      const i64 start = pixel * out.channels;
      if (dy) memcpy(out.data + start, dy + start, out.channels * sizeof(float));
      for (int channel = 0; channel < out.channels; channel += 4) {
        const auto read = [&](int i) { return x[start + channel + i]; };
        dropout.apply(dy != nullptr, pixel, out.channels, channel, read, out.data + start + channel);
      }
      out.finish(start, out.channels);
    }
  });
}
