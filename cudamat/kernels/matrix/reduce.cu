// Reduces a matrix along one axis. op.team threads, a power of two, reduce op.chunk terms of one result. If a result
// has several such splits, each is written to op.partials, and a second launch reduces those. Constants: REDUCER and
// WAY.
#include "common/safe_squares.h"
#include "matrix/reductions.h"

enum Way { STRIDED, CONTIGUOUS, PARTIALS };  // the layout of one result's terms

using Value = Choice<(REDUCER < LARGEST), double, float>::Type;
using Result = Partial<REDUCER, Value>;
static_assert(sizeof(Result) == 16);  // ops/matrices.pyx allocates this size.

constexpr bool IS_LIGHT = WAY == CONTIGUOUS && REDUCER < SUM_OF_PRODUCTS;
constexpr int THREADS = 256, LOADS_IN_FLIGHT = IS_LIGHT ? 16 : 8;
// With fewer than the 80 registers of three blocks, a sum of products waits for each pair of loads in turn.
constexpr int MIN_BLOCKS = IS_LIGHT ? 6 : REDUCER == SUM_OF_PRODUCTS ? 3 : 0;

// Few GPUs are fast at doubles, so a thread adds its terms as floats at three scales, of which one is in range.
struct ScaledSums {
  static constexpr float DOWN = 0x1p-80f, UP = 0x1p100f;
  float plain = 0, of_large = 0, of_small = 0;

  void take(float x, float y) {
    using Floats = Partial<REDUCER, float>;
    plain += Floats::term(x, y), of_large += Floats::term(x * DOWN, y * DOWN);
    if constexpr (Result::MULTIPLIES) of_small += Floats::term(x * UP, y * UP);
  }

  double total() const {
    if (!is_finite(plain)) return of_large * Result::term(1.0 / DOWN, 1.0 / DOWN);
    if (Result::MULTIPLIES && !is_in_safe_range(plain) && is_finite(of_small)) return of_small * (1.0 / UP / UP);
    return plain;
  }

  static bool is_finite(float x) { return fabsf(x) <= MAX_FLOAT; }
};

inline void take_terms(const Reduction& op, i64 j, int rank, Result& result) {
  const i64 last = smaller(op.chunk * (blockIdx.y + 1), op.length);
  const i64 along = WAY == CONTIGUOUS ? 1 : op.along, step = op.team * along;
  i64 i = op.chunk * blockIdx.y + rank, at = j * op.across + i * along;
  ScaledSums sums;
  for (; i < last; i += LOADS_IN_FLIGHT * op.team, at += LOADS_IN_FLIGHT * step) {
    const int left = smaller<i64>(last - i, LOADS_IN_FLIGHT * THREADS);
    float x[LOADS_IN_FLIGHT], y[LOADS_IN_FLIGHT];
#pragma unroll
    for (int n = 0; n < LOADS_IN_FLIGHT; ++n) {
      // An int offset keeps the light kernels within their 40 registers.
      x[n] = n * op.team < left ? (IS_LIGHT ? (op.x + at)[n * op.team] : op.x[at + n * step]) : 0;
      y[n] = REDUCER == SUM_OF_PRODUCTS && n * op.team < left ? op.y[at + n * step] : x[n];
    }
#pragma unroll
    for (int n = 0; n < LOADS_IN_FLIGHT; ++n) {
      if constexpr (Result::IS_SUM) sums.take(x[n], y[n]);
      else if (n * op.team < left) result.take(x[n], i + n * op.team);
    }
  }
  if constexpr (Result::IS_SUM) result.value = sums.total();
}

extern "C" __global__ __launch_bounds__(THREADS, MIN_BLOCKS) void reduce(const Reduction op) {
  __shared__ Value values[THREADS];
  __shared__ i64 indices[Result::IS_SUM ? 1 : THREADS];
  Result* const partials = static_cast<Result*>(op.partials);
  // Adjacent threads read adjacent elements. The threads of one team are `gap` apart.
  const int team_bits = __ffs(op.team) - 1, width = THREADS >> team_bits, gap = WAY == STRIDED ? width : 1;
  const int rank = threadIdx.x >> (__ffs(gap) - 1) & (op.team - 1);
  const i64 j = i64(blockIdx.x) * width + (gap == 1 ? threadIdx.x >> team_bits : threadIdx.x & (width - 1));
  Result result;
  if (j < op.count) {
    if constexpr (WAY == PARTIALS) {
#pragma unroll 4
      for (i64 split = rank; split < op.splits; split += op.team)
        result.take(partials[j * op.splits + split].value, partials[j * op.splits + split].index);
    } else {
      take_terms(op, j, rank, result);
    }
  }
  for (int distance = gap; distance < smaller(gap * op.team, 32); distance *= 2) {
    const i64 index = Result::IS_SUM ? 0 : __shfl_xor_sync(ALL_LANES, result.index, distance);
    result.take(__shfl_xor_sync(ALL_LANES, result.value, distance), index);
  }
  const int between_warps = larger(gap, 32);
  if (gap * op.team > between_warps) {
    values[threadIdx.x] = result.value;
    if constexpr (!Result::IS_SUM) indices[threadIdx.x] = result.index;
    __syncthreads();
    for (int distance = between_warps; !rank && distance < gap * op.team; distance += between_warps)
      result.take(values[threadIdx.x + distance], Result::IS_SUM ? 0 : indices[threadIdx.x + distance]);
  }
  if (rank || j >= op.count) return;
  if (WAY == PARTIALS || op.splits == 1) result.finish(op, j);
  else partials[j * op.splits + blockIdx.y] = result;
}
