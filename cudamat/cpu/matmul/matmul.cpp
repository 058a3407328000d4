// Multiplies pairs of matrices. See kernels/matmul/matmul.cu.
#include "common/registry.hpp"
#include "matmul/packed_matrix.hpp"

static void matmul_pairs(const Constants& constants, const Output& out, const float* a, const float* b) {
  const i64 m = constants.at("M"), depth = constants.at("DEPTH"), n = out.channels;
  const i64 a_pitch = constants.at("A_PITCH"), b_pitch = constants.at("B_PITCH");
  const bool transpose_a = constants.at("TRANSPOSE_A"), transpose_b = constants.at("TRANSPOSE_B");
  const i64 rows = PackedMatrix::MAX_ROWS, tiles = ceil_div(m, rows);
  parallel_for(out.pixels() / m * tiles, rows * n * (depth / 16 + 1), [&](i64 first, i64 last) {
    PackedMatrix right(depth, n);
    for (i64 task = first; task < last; ++task) {
      const i64 matrix = task / tiles, top = task % tiles * rows, count = smaller(rows, m - top);
      if (task == first || !top) right.pack({b + matrix * depth * n, b_pitch, transpose_b});
      const i64 start = (matrix * m + top) * n;
      right.multiply(MatrixView{a + matrix * m * depth, a_pitch, transpose_a}.from(top, 0), count, out.data + start, n);
      out.finish(start, count * n);
    }
  });
}
static const bool is_registered = register_loop("matmul", matmul_pairs);  // parallel.hpp has a `matmul` too.
