// A team (one thread, or a warp) reduces one of gridDim.y shares of one result. With several shares, each is left in
// `parts`, and a second launch joins them. Constants: REDUCER and VARIANT.
#include "reductions.h"

enum Variant { BY_THREADS, BY_WARPS, JOINING_PARTS };
constexpr int TEAM = VARIANT == BY_THREADS ? 1 : 32;
constexpr bool FROM_PARTS = VARIANT == JOINING_PARTS;

using Result = Partial<REDUCER, float>;
static_assert(sizeof(Result) == 16);  // as ops/matrices.pyx allocates

extern "C" __global__ void reduce(const Reduction op, Result* parts, i64 shares) {
  const i64 j = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / TEAM;
  const int rank = threadIdx.x % TEAM;
  if (j >= op.count) return;
  Result result;
  if constexpr (FROM_PARTS) {
    for (i64 share = rank; share < shares; share += TEAM)
      result.take(parts[share * op.count + j].value, parts[share * op.count + j].index);
  } else {
    const i64 stretch = ceil_div(ceil_div(op.length, shares), i64(TEAM)) * TEAM;
    const i64 last = smaller(stretch * (blockIdx.y + 1), op.length);
#pragma unroll 8
    for (i64 i = stretch * blockIdx.y + rank; i < last; i += TEAM)
      result.take(Result::term(op, j * op.across + i * op.along), i);
  }
  for (int distance = TEAM / 2; distance; distance /= 2) {
    const i64 index = Result::IS_SUM ? 0 : __shfl_xor_sync(ALL_LANES, result.index, distance);
    result.take(__shfl_xor_sync(ALL_LANES, result.value, distance), index);
  }
  if (rank) return;
  if (FROM_PARTS || shares == 1) result.finish(op, j);
  else parts[blockIdx.y * op.count + j] = result;
}
