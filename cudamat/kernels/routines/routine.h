// A routine is a function that is written once, in kernels/routines, and run by either back end over a matrix.
//
//   namespace routines {
//   inline void scale(Cell cell, Reusable x, float* out, float factor) { out[cell.at] = factor * x[cell.at]; }
//   ROUTINE(scale);
//   }
//
// Its first parameter is a Cell or a Team. The others are i64, float, a struct of i64s, a pointer (to const for an
// input) and, last of all, Random. An input that overlaps an output is copied first, unless it is Reusable.
#pragma once
#include "common/philox.h"

#define ROUTINE(name)  // The CPU back end redefines this, to register the routine.

// One element of the rows x columns that a routine is run over. `at` is row + rows * column.
struct Cell {
  i64 row, column, at;
};

// The threads that cooperate on one column: up to a warp on the GPU, and one on the CPU. All members must call `sum`
// and `largest` together. `sweep` calls body(i, row) for a member's rows out of at most 128, and may repeat the last
// row to avoid branches on the GPU. LANES is the number of adjacent rows that one member can take as a vector.
struct Team {
  i64 column;
  int rank;
#ifdef __CUDACC_RTC__
  int size;
  using Sum = float;  // On the CPU, one thread adds a whole column and needs more bits.
  static constexpr int AT_ONCE = 4, LANES = 1;

  template <class T, class Combine> T across(T x, Combine combine) const {
    const u32 members = ALL_LANES >> (32 - size) << (threadIdx.x % 32 - rank);
    for (int distance = size / 2; distance; distance /= 2) x = combine(x, __shfl_xor_sync(members, x, distance));
    return x;
  }

  template <class Body> static void repeat(int count, Body body) {
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (i < count) body(i);
  }

  template <class Body> void sweep(int rows, Body body) const {
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) body(i, smaller(rank + i * size, rows - 1));
  }
#else
  using Sum = double;
  static constexpr int size = 1, AT_ONCE = 128, LANES = AT_ONCE;

  template <class T, class Combine> T across(T x, Combine) const { return x; }

  template <class Body> static void repeat(int count, Body body) {
#pragma omp simd
    for (int i = 0; i < count; ++i) body(i);
  }

  template <class Body> void sweep(int rows, Body body) const {
    repeat(rows, [&](int i) { body(i, i); });
  }
#endif

  template <class T> T sum(T x) const {
    return across(x, [](T a, T b) { return a + b; });
  }
  template <class T> T largest(T x) const {
    return across(x, [](T a, T b) { return larger(a, b); });
  }

  // For each row, folds some steps into a total and calls finish(row, total). `steps(take)` calls take(step) for each
  // step, where step(total, row) returns the next total. Rows go several at a time, to amortize finding the steps.
  template <class Total = float, class Steps, class Finish>
  void fold(i64 rows, float start, Steps steps, Finish finish) const {
    for (i64 first = rank; first < rows; first += AT_ONCE * size) {
      const int count = ceil_div(int(smaller<i64>(rows - first, AT_ONCE * size)), int(size));
      Total totals[AT_ONCE];
      repeat(count, [&](int i) { totals[i] = start; });
      steps([&](auto step) { repeat(count, [&](int i) { totals[i] = step(totals[i], first + i * size); }); });
      repeat(count, [&](int i) { finish(first + i * size, totals[i]); });
    }
  }
};

// Returns the sum of term(i) for i = first, first + step, ... below `last`. A float32 sum drifts as it grows long, so
// a Sum takes at most 256 terms, which bounds its error at 8e-6 of their magnitudes.
template <class Sum, class Term> inline Sum long_sum(i64 first, i64 last, i64 step, Term term) {
  const auto chunk = [&](i64 start, i64 end) {
    Sum sum = 0;
    for (i64 i = start; i < end; i += step) sum += term(i);
    return sum;
  };
  const i64 span = 256 * step;
  if (last - first <= span) return chunk(first, last);
  double total = 0;
  for (i64 start = first; start < last; start += span) total += chunk(start, smaller(start + span, last));
  return total;
}

// An input that may alias an output, because no element is read after it is written, or by another thread.
struct Reusable {
  const float* data;
  operator const float*() const { return data; }
};

inline float not_a_number() { return nanf(""); }

// Truncates a float to an index. NaN and the infinities give an index that is out of any range.
inline i64 index_of(float value) { return fabsf(value) < 0x1p60f ? i64(value) : 1ll << 60; }

inline bool is_within(i64 index, i64 count) { return u64(index) < u64(count); }

// Sets old = keep * old + value. With keep = 0, `old` is not read.
inline void blend(float& old, float keep, float value) { old = keep == 0 ? value : keep * old + value; }

constexpr int MAX_WORDS = 40;

// A routine's packed arguments. `cost` estimates the operations per cell, which tells the CPU how many threads to use.
struct Call {
  i64 rows, columns, cost, team_size;
  u64 words[MAX_WORDS];
};

template <class... T> struct Types {};
template <class T> constexpr int words_in = (sizeof(T) + 7) / 8;

// Calls body with the arguments that `words` holds. Each argument starts at a word boundary.
template <class Body, class... Known> inline void unpack(Types<>, const u64*, Body body, Known... known) {
  body(known...);
}

template <class Next, class... Rest, class Body, class... Known>
inline void unpack(Types<Next, Rest...>, const u64* words, Body body, Known... known) {
  Next next;
  memcpy(&next, words, sizeof(Next));
  unpack(Types<Rest...>(), words + words_in<Next>, body, known..., next);
}
