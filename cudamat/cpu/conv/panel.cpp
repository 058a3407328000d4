// The microkernels of the panel GEMM: one loop with its accumulators in registers, built for each instruction set.
#include "common/vectors.hpp"
#include "conv/panel.hpp"

namespace {

// Prefetches a cache line into L2. The address may lie outside any array.
INLINED void prefetch([[maybe_unused]] const float* line) {
#ifdef __GNUC__
  __builtin_prefetch(line, 0, 2);
#endif
}

// Writes a tile of sums. All are read before any is written, since two vectors may overlap.
template <int LANES, int ROWS, int VECTORS>
INLINED void write(typename Floats<LANES>::Vector (&sums)[ROWS][VECTORS], const PanelGemm& gemm, const Offsets* rows,
                   i64 first_column, i64 last_column) {
  float* const c = gemm.c;
  i64 starts[ROWS], columns[VECTORS];
  FOR_TILE(i, j)
  starts[i] = rows[i].other, columns[j] = j + 1 < VECTORS ? first_column + j * LANES : last_column - LANES;
  if (gemm.adds_to_c) FOR_TILE(i, j) sums[i][j] += *vector_at<LANES>(c + starts[i] + columns[j]);
  if (gemm.is_last) gemm.epilogue.apply<LANES>(sums, [&](int i) { return starts[i]; }, columns);
  FOR_TILE(i, j) vector_at<LANES>(c + starts[i] + columns[j])[0] = sums[i][j];
}

// Writes LANES columns of one row, from `column` on.
template <int LANES>
INLINED void write_part(const float* row_sums, const PanelGemm& gemm, const Offsets* row, i64 column) {
  typename Floats<LANES>::Vector part[1][1];
  memcpy(part, row_sums + column, sizeof part);
  write<LANES>(part, gemm, row, gemm.column + column, gemm.column + column + LANES);
}

// Writes a tile whose only vector is wider than the GEMM's result.
void write_ragged(const float* tile, i64 width, const PanelGemm gemm, const Offsets* rows, i64 count) {
  for (i64 i = 0; i < count; ++i) {
    i64 j = 0;
#ifdef __GNUC__
    for (; j + 4 <= gemm.columns; j += 4) write_part<4>(tile + i * width, gemm, rows + i, j);
#endif
    for (; j < gemm.columns; ++j) write_part<1>(tile + i * width, gemm, rows + i, j);
  }
}

template <int LANES, int VECTORS, int ROWS> struct Tile {
  using Vector = typename Floats<LANES>::Vector;
  static constexpr int WIDTH = LANES * VECTORS, LINES = ceil_div(WIDTH, LINE_FLOATS);
  Vector sums[ROWS][VECTORS];

  INLINED void add_step(const float* const (&a)[ROWS], i64 at, const float* weights) {
    FOR_TILE(i, j) sums[i][j] += a[i][at] * reinterpret_cast<const Vector*>(weights)[j];
  }

  INLINED void add_runs(PanelGemm& gemm, const Offsets* rows, const float* const (&a)[ROWS]) {
    // The epilogue's operands are prefetched one row at a time, since all at once would stall the loop.
    const float *epilogue_rows[2 * ROWS], **wanted = epilogue_rows, *upcoming = gemm.upcoming;
    if (!gemm.adds_to_c) {
      UNROLLED
      for (int i = 0; i < ROWS; ++i) *wanted++ = gemm.c + gemm.column + rows[i].other;
    }
    if (gemm.is_last && gemm.epilogue.addend) {
      UNROLLED
      for (int i = 0; i < ROWS; ++i) *wanted++ = gemm.epilogue.addend + gemm.column + rows[i].other;
    }
    for (const Run *run = gemm.runs, *end = run + gemm.run_count; run != end; ++run) {
      const i64 first = larger(run->step, gemm.first_step), shift = run->a - run->step;
      const i64 last = smaller(run->step + run->length, gemm.last_step) + shift, prefetch_stride = gemm.prefetch_stride;
      const float* b = gemm.b + first * WIDTH;
      i64 at = first + shift;
      for (; at <= last - STEPS_PER_PREFETCH; at += STEPS_PER_PREFETCH, b += STEPS_PER_PREFETCH * WIDTH) {
        if (wanted != epilogue_rows) {
          const float* row = *--wanted;
          UNROLLED
          for (int j = 0; j < LINES; ++j) prefetch(row + j * LINE_FLOATS);
        }
        UNROLLED
        for (int k = 0; k < STEPS_PER_PREFETCH; ++k) {
          if (k < LINES) prefetch(upcoming), upcoming += prefetch_stride;
          add_step(a, at + k, b + k * WIDTH);
        }
      }
      for (; at < last; ++at, b += WIDTH) add_step(a, at, b);
    }
    gemm.upcoming = upcoming;
  }

  INLINED void multiply(PanelGemm& gemm, const Offsets* rows) {
    const float* a[ROWS];
    FOR_TILE(i, j) a[i] = gemm.a + rows[i].a, sums[i][j] = Vector{};
    add_runs(gemm, rows, a);
    if (VECTORS > 1 || gemm.columns == LANES)
      return write<LANES>(sums, gemm, rows, gemm.column, gemm.column + gemm.columns);
    float values[ROWS][WIDTH];  // Indexing the tile itself would keep it out of registers.
    FOR_TILE(i, j) reinterpret_cast<Vector*>(values[i])[j] = sums[i][j];
    write_ragged(values[0], WIDTH, gemm, rows, ROWS);
  }
};

// Splits the rows into tiles of nearly equal height. BY_HEIGHT are the functions for tiles of one row, two rows, and so
// on.
template <auto... BY_HEIGHT> void multiply_evenly(PanelGemm& gemm) {
  static_assert(sizeof...(BY_HEIGHT) == TILE_ROWS);
  static constexpr void (*multiply[])(PanelGemm&, const Offsets*, i64) = {BY_HEIGHT...};
  const i64 tiles = ceil_div<i64>(gemm.row_count, TILE_ROWS);
  const i64 height = gemm.row_count / tiles, taller = gemm.row_count % tiles;
  if (taller) multiply[height](gemm, gemm.rows, taller);
  multiply[height - 1](gemm, gemm.rows + taller * (height + 1), tiles - taller);
}

// Defines NAME<lanes, vectors>, a kernel whose functions have the given attributes.
#define DEFINE_KERNEL(NAME, ATTRIBUTES)                                                     \
  template <int LANES, int VECTORS, int ROWS>                                               \
  ATTRIBUTES void multiply_##NAME(PanelGemm& gemm, const Offsets* rows, i64 count) {        \
    for (; count; --count, rows += ROWS) Tile<LANES, VECTORS, ROWS>().multiply(gemm, rows); \
  }                                                                                         \
  template <int LANES, int VECTORS, int... ROWS>                                            \
  constexpr auto NAME##_tiles = multiply_evenly<multiply_##NAME<LANES, VECTORS, ROWS>...>;  \
  template <int LANES, int VECTORS>                                                         \
  constexpr PanelKernel NAME{LANES * VECTORS, LANES, NAME##_tiles<LANES, VECTORS, 1, 2, 3, 4, 5, 6>};

DEFINE_KERNEL(portable, )

#ifdef FOR_AVX2
DEFINE_KERNEL(avx2, FOR_AVX2)
DEFINE_KERNEL(avx512, FOR_AVX512)
#endif

// The kernels, widest first. A tile's accumulators, a row of b and a value of a fit in the registers.
constexpr PanelKernel KERNELS[] = {
#ifdef FOR_AVX2
    avx512<16, 4>,  avx512<16, 3>,  avx512<16, 2>, avx512<16, 1>, avx2<8, 2>, avx2<8, 1>,
#endif
#ifdef __GNUC__
    portable<4, 2>, portable<4, 1>,
#endif
    portable<1, 1>};

}  // namespace

const PanelKernel& panel_kernel_for(i64 columns) {
  const i64 lanes = usable_lanes();
  const i64 vector = smaller<i64>(lanes, widest_vector_for(columns)), vectors = ceil_div(columns, vector);
  // The panels get equal widths, since a narrow one is slow.
  columns = lanes == 16 ? ceil_div(vectors, ceil_div(vectors, WIDEST_PANEL / lanes)) * vector : vectors * vector;
  const PanelKernel* kernel = KERNELS;
  while (kernel->width > columns || kernel->lanes > lanes) ++kernel;
  return *kernel;
}
