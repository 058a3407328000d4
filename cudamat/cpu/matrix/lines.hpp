// Sums and extremes of consecutive floats, for use inside `with_vectors`.
#pragma once
#include "common/vectors.hpp"

// Returns the float64 sum of term(i) for i < length. The order of the additions depends only on the length.
template <class Term> INLINED double sum_of_run(i64 length, const Term& term) {
  constexpr int WIDTH = 32, QUARTER = WIDTH / 4;
  double total = 0;
  i64 at = 0;
  if (length >= WIDTH) {
    double sums[WIDTH] = {};
    for (; at + WIDTH <= length; at += WIDTH) {
#pragma omp simd
      for (int i = 0; i < WIDTH; ++i) sums[i] += term(at + i);
    }
    double folded[QUARTER];
#pragma omp simd
    for (int i = 0; i < QUARTER; ++i)
      folded[i] = (sums[i] + sums[i + QUARTER]) + (sums[i + 2 * QUARTER] + sums[i + 3 * QUARTER]);
    total = ((folded[0] + folded[4]) + (folded[2] + folded[6])) + ((folded[1] + folded[5]) + (folded[3] + folded[7]));
  }
  for (; at < length; ++at) total += term(at);
  return total;
}

// Combines the lanes of a vector by halves. merge(a, b) updates a, and must take vectors of any width.
template <int LANES, class Merge> INLINED float across_lanes(const float* lanes, const Merge& merge) {
  if constexpr (LANES == 1) {
    return lanes[0];
  } else {
    typename Floats<LANES / 2>::Vector low, high;
    memcpy(&low, lanes, sizeof low), memcpy(&high, lanes + LANES / 2, sizeof high);
    merge(low, high);
    return across_lanes<LANES / 2>(reinterpret_cast<const float*>(&low), merge);
  }
}

// Returns the largest or the smallest value, where a zero may have either sign. Without KEEPS_NAN it skips NaN, and
// returns an infinity if nothing is left.
template <int LANES, bool IS_LARGEST, bool KEEPS_NAN> INLINED float extreme_of_run(const float* x, i64 length) {
  if constexpr (LANES > 1) {
    if (length < LANES) return extreme_of_run<(LANES > 4 ? 4 : 1), IS_LARGEST, KEEPS_NAN>(x, length);
  }
  using Vector = typename Floats<LANES>::Vector;
  constexpr int CHAINS = 4;
  const auto keep_better = [](auto& best, const auto& other) {
    if constexpr (IS_LARGEST) best = other > best ? other : best;
    else best = other < best ? other : best;
  };
  const auto keep_nan = [](auto& found, const auto& other) {
    if constexpr (KEEPS_NAN) found = other != other ? other : found;
  };
  Vector best[CHAINS], nan[CHAINS] = {};
  UNROLLED
  for (int i = 0; i < CHAINS; ++i) best[i] = Vector{} + (IS_LARGEST ? -INFINITY : INFINITY);
  const auto take = [&](int chain, i64 at) {
    const Vector values = *vector_at<LANES>(x + at);
    keep_better(best[chain], values), keep_nan(nan[chain], values);
  };
  i64 at = 0;
  for (; at + CHAINS * LANES <= length; at += CHAINS * LANES) {
    UNROLLED
    for (int i = 0; i < CHAINS; ++i) take(i, at + i * LANES);
  }
  for (; at < length; at += LANES) take(0, smaller(at, length - LANES));
  UNROLLED
  for (int i = 1; i < CHAINS; ++i) keep_better(best[0], best[i]), nan[0] += nan[i];
  const Vector extremes = best[0], nans = nan[0];
  if constexpr (KEEPS_NAN) {
    const float sum =
        across_lanes<LANES>(reinterpret_cast<const float*>(&nans), [](auto& a, const auto& b) { a += b; });
    if (sum != sum) return sum;
  }
  return across_lanes<LANES>(reinterpret_cast<const float*>(&extremes), keep_better);
}

// Returns the index of the first value that equals `wanted`, or `length` if none does. The length is below 2^24.
template <int LANES> INLINED int find_in_run(const float* x, int length, float wanted) {
  if constexpr (LANES > 1) {
    if (length < LANES) return find_in_run<(LANES > 4 ? 4 : 1)>(x, length, wanted);
  }
  using Vector = typename Floats<LANES>::Vector;
  static constexpr float RANKS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  // Each lane keeps the start of the earliest vector that matches in that lane.
  Vector starts = Vector{} + float(length);
  for (int at = length - LANES; at > 0; at -= LANES)
    starts = *vector_at<LANES>(x + at) == wanted ? Vector{} + float(at) : starts;
  starts = *vector_at<LANES>(x) == wanted ? Vector{} : starts;
  const Vector indices = starts + *vector_at<LANES>(RANKS);
  return across_lanes<LANES>(reinterpret_cast<const float*>(&indices),
                             [](auto& a, const auto& b) { a = b < a ? b : a; });
}
