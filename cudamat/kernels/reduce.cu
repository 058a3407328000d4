// op.team threads, a power of two, reduce op.stretch terms of one result. If that has several such shares, each is
// left in op.parts, and a second launch joins them. Constants: REDUCER and WAY.
#include "reductions.h"

enum Way { APART, NEIGHBOURS, JOINING };  // how one result's terms lie

using Result = Partial<REDUCER, float>;
static_assert(sizeof(Result) == 16);  // as ops/matrices.pyx allocates

constexpr bool IS_LIGHT = WAY == NEIGHBOURS && REDUCER < SUM_OF_PRODUCTS;
constexpr int THREADS = 256, IN_FLIGHT = IS_LIGHT ? 16 : 8;

inline void take_terms(const Reduction& op, i64 j, int rank, Result& result) {
  const i64 last = smaller(op.stretch * (blockIdx.y + 1), op.length), step = op.team * op.along;
  i64 i = op.stretch * blockIdx.y + rank, at = j * op.across + i * op.along;
  for (; i < last; i += IN_FLIGHT * op.team, at += IN_FLIGHT * step) {
    const int left = smaller<i64>(last - i, IN_FLIGHT * THREADS);
    float terms[IN_FLIGHT];
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) terms[n] = n * op.team < left ? Result::term(op, at + n * step) : 0;
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n)
      if (Result::IS_SUM || n * op.team < left) result.take(terms[n], i + n * op.team);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, IS_LIGHT ? 6 : 0) void reduce(const Reduction op) {
  __shared__ float values[THREADS];
  __shared__ i64 indices[Result::IS_SUM ? 1 : THREADS];
  Result* const parts = static_cast<Result*>(op.parts);
  // Neighbouring threads read neighbouring elements. Those of one team lie `gap` apart.
  const int team_bits = __ffs(op.team) - 1, width = THREADS >> team_bits, gap = WAY == APART ? width : 1;
  const int rank = threadIdx.x >> (__ffs(gap) - 1) & (op.team - 1);
  const i64 j = i64(blockIdx.x) * width + (gap == 1 ? threadIdx.x >> team_bits : threadIdx.x & (width - 1));
  Result result;
  if (j < op.count) {
    if constexpr (WAY == JOINING) {
#pragma unroll 4
      for (i64 share = rank; share < op.shares; share += op.team)
        result.take(parts[j * op.shares + share].value, parts[j * op.shares + share].index);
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
  if (WAY == JOINING || op.shares == 1) result.finish(op, j);
  else parts[j * op.shares + blockIdx.y] = result;
}
