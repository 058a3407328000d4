// The stages of an epilogue that a microkernel applies while its sums are still in registers.
#pragma once
#include <utility>

#include "common/images.hpp"
#include "common/vectors.hpp"

// Loops over a tile of ROWS by VECTORS. Only a loop that is fully unrolled lets the tile stay in registers.
#define FOR_TILE(i, j)                    \
  UNROLLED                                \
  for (int i = 0; i < ROWS; ++i) UNROLLED \
  for (int j = 0; j < VECTORS; ++j)

struct TileEpilogue {
  const float *bias = nullptr, *multiplier = nullptr;  // These have a value for each channel.
  const float* addend = nullptr;                       // It is laid out like the output.
  int activation = LINEAR;                             // It is RELU for any clamp, or HARD_SWISH.
  float minimum = 0, maximum = INFINITY;

  // Moves the leading stages that a microkernel can apply out of `out`.
  static TileEpilogue take_from(Output& out) {
    TileEpilogue taken;
    if (out.scale != 1 || (out.bias && out.bias_size != out.channels)) return taken;
    std::swap(taken.bias, out.bias);
    if (out.multiplier.data && out.multiplier.count == 1 && out.multiplier.channels == out.channels)
      taken.multiplier = std::exchange(out.multiplier.data, nullptr);
    if (out.multiplier.data || out.broadcast_addend.data) return taken;
    std::swap(taken.addend, out.addend);
    if (out.activation == RELU6) taken.maximum = 6, out.activation = RELU;
    if (out.activation == HARD_SWISH) taken.maximum = 1;
    if (out.activation == RELU || out.activation == HARD_SWISH) std::swap(taken.activation, out.activation);
    return taken;
  }

  // Updates sums[i][j], which has the channels from columns[j] on, of the pixel that starts at rows[i] in the output. A
  // NaN stays a NaN.
  template <int LANES, int ROWS, int VECTORS>
  INLINED void apply(typename Floats<LANES>::Vector (&sums)[ROWS][VECTORS], const i64 (&rows)[ROWS],
                     const i64 (&columns)[VECTORS]) const {
    using Vector = typename Floats<LANES>::Vector;
    const Vector low = minimum - Vector{}, high = maximum - Vector{};
    const auto clamp = [&](Vector& value) {
      value = low > value ? low : value;
      value = high < value ? high : value;
    };
    if (bias) FOR_TILE(i, j) sums[i][j] += *vector_at<LANES>(bias + columns[j]);
    if (multiplier && addend) {  // One expression rounds alike in every kernel, as a fused multiply-add or not.
      FOR_TILE(i, j)
      sums[i][j] =
          sums[i][j] * *vector_at<LANES>(multiplier + columns[j]) + *vector_at<LANES>(addend + rows[i] + columns[j]);
    } else if (multiplier) {
      FOR_TILE(i, j) sums[i][j] *= *vector_at<LANES>(multiplier + columns[j]);
    } else if (addend) {
      FOR_TILE(i, j) sums[i][j] += *vector_at<LANES>(addend + rows[i] + columns[j]);
    }
    if (activation == RELU) {
      FOR_TILE(i, j) clamp(sums[i][j]);
    } else if (activation == HARD_SWISH) {
      FOR_TILE(i, j) {
        Vector gate = sums[i][j] * (1.f / 6) + 0.5f;
        clamp(gate);
        sums[i][j] *= gate;
      }
    }
  }
};
