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
  int activation = LINEAR;                             // It may also be RELU, RELU6 or HARD_SWISH.

  // Moves the leading stages that a microkernel can apply out of `out`.
  static TileEpilogue take_from(Output& out) {
    TileEpilogue taken;
    if (out.scale != 1 || (out.bias && out.bias_size != out.channels)) return taken;
    std::swap(taken.bias, out.bias);
    if (out.multiplier.data && out.multiplier.count == 1 && out.multiplier.channels == out.channels)
      taken.multiplier = std::exchange(out.multiplier.data, nullptr);
    if (out.multiplier.data || out.broadcast_addend.data) return taken;
    std::swap(taken.addend, out.addend);
    if (out.activation == RELU || out.activation == RELU6 || out.activation == HARD_SWISH)
      std::swap(taken.activation, out.activation);
    return taken;
  }

  // Updates sums[i][j], which has the channels from columns[j] on, of the pixel that starts at row(i) in the output. A
  // NaN stays a NaN.
  template <int LANES, int ROWS, int VECTORS, class Row>
  INLINED void apply(typename Floats<LANES>::Vector (&sums)[ROWS][VECTORS], const Row& row,
                     const i64 (&columns)[VECTORS]) const {
    using Vector = typename Floats<LANES>::Vector;
    if (bias) FOR_TILE(i, j) sums[i][j] += *vector_at<LANES>(bias + columns[j]);
    if (multiplier && addend) {  // One expression rounds alike in every kernel, as a fused multiply-add or not.
      FOR_TILE(i, j)
      sums[i][j] =
          sums[i][j] * *vector_at<LANES>(multiplier + columns[j]) + *vector_at<LANES>(addend + row(i) + columns[j]);
    } else if (multiplier) {
      FOR_TILE(i, j) sums[i][j] *= *vector_at<LANES>(multiplier + columns[j]);
    } else if (addend) {
      FOR_TILE(i, j) sums[i][j] += *vector_at<LANES>(addend + row(i) + columns[j]);
    }
    if (activation == LINEAR) return;
    const Vector zero = *vector_at<LANES>(bounds[0]), six = *vector_at<LANES>(bounds[1]);
    if (activation == HARD_SWISH) {  // This rounds as `hard_sigmoid` does.
      const Vector one = *vector_at<LANES>(bounds[2]);
      FOR_TILE(i, j) {
        Vector gate = sums[i][j] * (1.f / 6) + 0.5f;
        gate = zero > gate ? zero : gate;
        sums[i][j] *= one < gate ? one : gate;
      }
      return;
    }
    FOR_TILE(i, j) sums[i][j] = zero > sums[i][j] ? zero : sums[i][j];
    if (activation == RELU6) FOR_TILE(i, j) sums[i][j] = six < sums[i][j] ? six : sums[i][j];
  }

 private:
  // These are variables, because GCC turns a clamp to constants into slower comparisons and blends.
  alignas(64) static inline float bounds[3][16] = {
      {}, {6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6, 6}, {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}};
};
