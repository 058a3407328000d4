// The reductions of CUDAMatrix. One thread computes each result, so the number of threads changes none.
#include <algorithm>

#include "common/dispatch.hpp"
#include "matrix/lines.hpp"
#include "matrix/matrix.hpp"

namespace {

// Replaces the best value so far, and its index, if a later value is better.
template <class Result, bool WANTS_INDEX, class Index>
inline void challenge(float& best, Index& index, float value, Index at) {
  const float old = best;
  bool wins = Result::IS_LARGEST ? value > old : value < old;
  if (Result::KEEPS_NAN) wins |= (value != value) & (!WANTS_INDEX | (old == old));
  best = wins ? value : old;
  if (WANTS_INDEX) index = wins ? at : index;
}

// Finds the first block that holds the extreme, and searches that block only if the position matters.
template <int LANES, class Result> inline Result extreme_of_line(const float* x, i64 length, bool wants_index) {
  constexpr i64 BLOCK = 64 * LANES;
  Result of_blocks;
  for (i64 at = 0; at < length; at += BLOCK)
    of_blocks.take(extreme_of_run<LANES, Result::IS_LARGEST, Result::KEEPS_NAN>(x + at, smaller(BLOCK, length - at)),
                   at);
  const float value = of_blocks.value;
  // The first of several zeros decides the sign.
  if (of_blocks.index == Result::NO_INDEX || !(wants_index || value == 0)) return of_blocks;
  i64 at = of_blocks.index;
  if (value == value) at += find_in_run<LANES>(x + at, smaller(BLOCK, length - at), value);
  else at = std::find_if(x + at, x + length, [](float other) { return other != other; }) - x;
  return {x[at], at};
}

// Finds the extremes of lines that are shorter than a vector, without branches on the values.
template <class Result> inline void compare_short_runs(const Reduction op, i64 first, i64 last) {
  constexpr int AT_ONCE = 256;
  float best[AT_ONCE];
  int indices[AT_ONCE];
  for (i64 start = first; start < last; start += AT_ONCE) {
    const int width = smaller<i64>(AT_ONCE, last - start);
    std::fill_n(best, width, Result::IS_LARGEST ? -INFINITY : INFINITY), std::fill_n(indices, width, 0);
    for (int i = 0; i < op.length; ++i) {
#pragma omp simd
      for (int j = 0; j < width; ++j)
        challenge<Result, true>(best[j], indices[j], op.x[(start + j) * op.across + i], i);
    }
    for (int j = 0; j < width; ++j) {
      Result result;
      result.take(best[j], indices[j]);
      result.finish(op, start + j);
    }
  }
}

// Reduces lines whose elements are consecutive.
template <int LANES, class Result> inline void reduce_runs(const Reduction& op, i64 first, i64 last) {
  if constexpr (!Result::IS_SUM) {
    if (op.length > 0 && op.length < 8) return compare_short_runs<Result>(op, first, last);
  }
  for (i64 j = first; j < last; ++j) {
    const i64 start = j * op.across;
    if constexpr (Result::IS_SUM)
      Result{sum_of_run(op.length, [&](i64 i) { return Result::term(op, start + i); })}.finish(op, j);
    else extreme_of_line<LANES, Result>(op.x + start, op.length, op.outcome != FLOAT_VALUE).finish(op, j);
  }
}

constexpr i64 WIDTH = 2048;  // The partial results of this many lines stay in the first-level cache.

// Calls step(j, i) for `width` lines and each i < length, in the order of i for each line. Several steps share a pass,
// so that a partial result stays in a register.
template <class Step> inline void sweep(i64 width, i64 length, const Step& step) {
  i64 i = 0;
  for (; i + 4 <= length; i += 4) {
#pragma omp simd
    for (i64 j = 0; j < width; ++j) step(j, i), step(j, i + 1), step(j, i + 2), step(j, i + 3);
  }
  for (; i < length; ++i) {
#pragma omp simd
    for (i64 j = 0; j < width; ++j) step(j, i);
  }
}

template <class Result> inline void sum_side_by_side(const Reduction op, i64 start, i64 width) {
  alignas(64) double sums[WIDTH];
  std::fill_n(sums, width, 0.0);
  sweep(width, op.length, [&](i64 j, i64 i) { sums[j] += Result::term(op, start + j + i * op.along); });
  for (i64 j = 0; j < width; ++j) Result{sums[j]}.finish(op, start + j);
}

template <class Result, bool WANTS_INDEX> inline void compare_side_by_side(const Reduction op, i64 start, i64 width) {
  alignas(64) float best[WIDTH];
  alignas(64) i64 indices[WIDTH];
  std::fill_n(best, width, Result::IS_LARGEST ? -INFINITY : INFINITY);
  if (WANTS_INDEX) std::fill_n(indices, width, 0);
  sweep(width, op.length,
        [&](i64 j, i64 i) { challenge<Result, WANTS_INDEX>(best[j], indices[j], op.x[start + j + i * op.along], i); });
  for (i64 j = 0; j < width; ++j) {
    Result result;
    if (op.length) result.take(best[j], WANTS_INDEX ? indices[j] : 0);
    result.finish(op, start + j);
  }
}

// Reduces lines that are adjacent in memory, a strip at a time.
template <class Result> inline void reduce_side_by_side(const Reduction& op, i64 first, i64 last) {
  for (i64 start = first; start < last; start += WIDTH) {
    const i64 width = smaller(WIDTH, last - start);
    if constexpr (Result::IS_SUM) sum_side_by_side<Result>(op, start, width);
    else if (op.outcome == FLOAT_VALUE) compare_side_by_side<Result, false>(op, start, width);
    else compare_side_by_side<Result, true>(op, start, width);
  }
}

template <class Result> void reduce_lines(const Reduction& op, i64 first, i64 last) {
  if (op.along == 1) with_vectors([=](auto lanes) { reduce_runs<decltype(lanes)::value, Result>(op, first, last); });
  else vectorized([=] { reduce_side_by_side<Result>(op, first, last); });
}

}  // namespace

void cpu::reduce(int reducer, const Reduction& op) {
  void (*reduce_range)(const Reduction&, i64, i64) = nullptr;
  with_constant<REDUCER_COUNT>(
      reducer, [&](auto chosen) { reduce_range = reduce_lines<Partial<decltype(chosen)::value, double>>; });
  parallel_for(op.count, op.length, [&](i64 first, i64 last) { reduce_range(op, first, last); });
}
