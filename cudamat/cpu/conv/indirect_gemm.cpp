// The microkernels of the indirect GEMM: one loop with its accumulators in registers, built for each instruction set.
#include <string.h>

#include "common/vectors.hpp"
#include "conv/indirect_gemm.hpp"

namespace {

template <class Vector> INLINED void write_partial_sums(const Vector& vector, float* c, const IndirectGemm& gemm) {
  const Vector sums = vector;  // Taking the address of the tile would keep it out of registers.
  float values[sizeof sums / sizeof(float)];
  memcpy(values, &sums, sizeof sums);
  for (i64 j = 0; j < gemm.columns; ++j) c[j] = gemm.adds_to_c ? c[j] + values[j] : values[j];
}

// Computes ROWS rows starting at `first`, or as many as are left.
template <int LANES, int VECTORS, int ROWS, bool DEPTHWISE>
INLINED void multiply_tile(const IndirectGemm& gemm, i64 first) {
  using Vector = typename Floats<LANES>::Vector;
  const Offsets* rows = gemm.rows + first;
  const i64 count = gemm.row_count - first;
  const float* a[ROWS];
  Vector sums[ROWS][VECTORS];
  UNROLLED
  for (int i = 0; i < ROWS; ++i) {
    a[i] = gemm.a + rows[i < count ? i : 0].a;
    UNROLLED
    for (int j = 0; j < VECTORS; ++j) sums[i][j] = Vector{};
  }
  for (const Offsets *step = gemm.steps, *end = step + gemm.step_count; step != end; ++step) {
    const Vector* b = reinterpret_cast<const Vector*>(gemm.b + step->other);
    UNROLLED
    for (int i = 0; i < ROWS; ++i) {
      UNROLLED
      for (int j = 0; j < VECTORS; ++j) {
        if constexpr (DEPTHWISE) sums[i][j] += reinterpret_cast<const Vector*>(a[i] + step->a)[j] * b[j];
        else sums[i][j] += a[i][step->a] * b[j];
      }
    }
  }
  UNROLLED
  for (int i = 0; i < ROWS; ++i) {
    if (i >= count) break;
    Vector* c = reinterpret_cast<Vector*>(gemm.c + rows[i].other);
    if (VECTORS == 1 && gemm.columns < LANES) write_partial_sums(sums[i][0], gemm.c + rows[i].other, gemm);
    else {
      UNROLLED
      for (int j = 0; j < VECTORS; ++j) c[j] = gemm.adds_to_c ? c[j] + sums[i][j] : sums[i][j];
    }
  }
}

template <int LANES, int VECTORS, int ROWS, bool DEPTHWISE> INLINED void multiply_rows(IndirectGemm gemm) {
  i64 first = 0;
  for (; gemm.row_count - first > ROWS / 2; first += ROWS) multiply_tile<LANES, VECTORS, ROWS, DEPTHWISE>(gemm, first);
  if (first < gemm.row_count) multiply_tile<LANES, VECTORS, ROWS / 2, DEPTHWISE>(gemm, first);
}

// Defines NAME<lanes, vectors, rows>, a kernel whose functions have the given attributes.
#define DEFINE_KERNEL(NAME, ATTRIBUTES)                                                               \
  template <int LANES, int VECTORS, int ROWS, bool DEPTHWISE>                                         \
  ATTRIBUTES void multiply_##NAME(const IndirectGemm& gemm) {                                         \
    multiply_rows<LANES, VECTORS, ROWS, DEPTHWISE>(gemm);                                             \
  }                                                                                                   \
  template <int LANES, int VECTORS, int ROWS>                                                         \
  constexpr IndirectKernel NAME{LANES * VECTORS, LANES, multiply_##NAME<LANES, VECTORS, ROWS, false>, \
                                multiply_##NAME<LANES, VECTORS, 4, true>};

DEFINE_KERNEL(portable, )

#ifdef FOR_AVX2
DEFINE_KERNEL(avx2, FOR_AVX2)
DEFINE_KERNEL(avx512, FOR_AVX512)
#endif

// The kernels, in order of preference. A tile's accumulators, a row of b and a value of a fit in the registers.
constexpr IndirectKernel KERNELS[] = {
#ifdef FOR_AVX2
    avx512<16, 4, 6>,  avx512<16, 3, 8>,  avx512<16, 2, 8>, avx512<16, 1, 8>, avx2<8, 2, 6>, avx2<8, 1, 8>,
#endif
#ifdef __GNUC__
    portable<4, 2, 6>, portable<4, 1, 8>,
#endif
    portable<1, 1, 8>};

}  // namespace

const IndirectKernel& kernel_for(i64 columns, bool may_overhang) {
  const int lanes = usable_lanes();
  if (may_overhang && columns < lanes) columns = columns > 8 ? lanes : smaller(lanes, 8);
  const IndirectKernel* kernel = KERNELS;
  while (kernel->width > columns || kernel->lanes > lanes) ++kernel;
  return *kernel;
}
