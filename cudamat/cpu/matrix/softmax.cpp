// The softmax of CUDAMatrix, with the contract of the routine in kernels/routines/softmax.h. `out` may be x itself.
#include <algorithm>

#include "common/vector_math.hpp"
#include "matrix/lines.hpp"
#include "matrix/matrix.hpp"

namespace {

template <int LANES> inline void softmax_of_column(const float* x, float* out, i64 classes) {
  const float top = larger(-MAX_FLOAT, extreme_of_run<LANES, true, false>(x, classes));
#pragma omp simd
  for (i64 i = 0; i < classes; ++i) out[i] = VectorMath::exp(x[i] - top);
  const float total = sum_of_run(classes, [&](i64 i) { return out[i]; });
#pragma omp simd
  for (i64 i = 0; i < classes; ++i) out[i] /= total;
}

constexpr i64 MAX_ROWS = 1024;

inline void softmax_of_rows(const float* x, float* out, i64 rows, i64 classes, i64 pitch) {
  alignas(64) float tops[MAX_ROWS];
  alignas(64) double totals[MAX_ROWS];
  std::fill_n(tops, rows, -MAX_FLOAT), std::fill_n(totals, rows, 0.0);
  const auto for_each_element = [&](auto body) {
    for (i64 column = 0; column < classes; ++column) {
#pragma omp simd
      for (i64 row = 0; row < rows; ++row) body(row, column * pitch + row);
    }
  };
  for_each_element([&](i64 row, i64 at) { tops[row] = larger(tops[row], x[at]); });
  for_each_element([&](i64 row, i64 at) { totals[row] += out[at] = VectorMath::exp(x[at] - tops[row]); });
  for_each_element([&](i64 row, i64 at) { out[at] /= float(totals[row]); });
}

}  // namespace

void cpu::softmax(const float* x, float* out, i64 samples, i64 classes, bool samples_are_rows) {
  constexpr i64 COST = 8;
  if (!samples_are_rows) {
    return parallel_for(samples, classes * COST, [&](i64 first, i64 last) {
      with_vectors([=](auto lanes) {
        for (i64 j = first; j < last; ++j)
          softmax_of_column<decltype(lanes)::value>(x + j * classes, out + j * classes, classes);
      });
    });
  }
  // Threads take whole vectors of rows, so the same code computes a row however many threads there are.
  constexpr i64 BLOCK = 16;
  parallel_for(ceil_div(samples, BLOCK), BLOCK * classes * COST, [&](i64 first, i64 last) {
    vectorized([=, end = smaller(last * BLOCK, samples)] {
      for (i64 row = first * BLOCK; row < end; row += MAX_ROWS)
        softmax_of_rows(x + row, out + row, smaller(MAX_ROWS, end - row), classes, samples);
    });
  });
}
