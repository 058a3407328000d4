// The right operand of small matmuls, packed for the microkernels of the convolutions.
#pragma once
#include <algorithm>

#include "conv/direct_conv.hpp"
#include "conv/indirect_gemm.hpp"

class PackedMatrix {
 public:
  static constexpr i64 MAX_ROWS = 48;  // This many rows of a result are computed at a time.

  // The microkernels read whole vectors, so each row is padded to the widest.
  PackedMatrix(i64 depth, i64 columns)
      : depth(depth), columns(columns), pitch(ceil_div<i64>(columns, 16) * 16), values(depth * pitch), steps(depth) {}

  void pack(MatrixView b) {
    if (b.transposed) return transpose(b.data, b.pitch, values.data(), pitch, columns, depth);
    for (i64 k = 0; k < depth; ++k) std::copy_n(b.from(k, 0).data, columns, &values[k * pitch]);
  }

  // Overwrites up to MAX_ROWS rows of `c` with those of a times this matrix.
  void multiply(MatrixView a, i64 count, float* c, i64 c_pitch) {
    Offsets rows[MAX_ROWS];
    for (i64 i = 0; i < count; ++i) rows[i] = {a.from(i, 0).data - a.data, i * c_pitch};
    for (i64 k = 0; k < depth; ++k) steps[k] = {a.from(0, k).data - a.data, k * pitch};
    for (i64 j = 0; j < columns;) {
      const IndirectKernel& kernel = kernel_for(columns - j, true);
      const i64 width = smaller<i64>(kernel.width, columns - j);
      kernel.dense({a.data, values.data() + j, c + j, rows, steps.data(), count, depth, width, false});
      j += width;
    }
  }

 private:
  i64 depth, columns, pitch;
  std::vector<float> values;
  std::vector<Offsets> steps;
};
