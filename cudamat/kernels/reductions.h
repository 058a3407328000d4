// Reductions of a matrix along one axis.
#pragma once
#include "portable.h"

enum Reducer { SUM, SUM_OF_SQUARES, SUM_OF_MAGNITUDES, SUM_OF_PRODUCTS, LARGEST, SMALLEST, REDUCER_COUNT };

// out[j] = scale * (the reduction of x[j * across + i * along] over i < length) + keep * out[j], for j < count.
// `y` is laid out like x, for SUM_OF_PRODUCTS. With `wants_index`, an extreme gives its position instead.
struct Reduction {
  const float *x, *y;
  float* out;
  i64 count, length, across, along;
  float scale, keep;
  int wants_index;
  int team;  // this and the rest are for reduce.cu
  i64 shares, stretch;
  void* parts;
};

// The result so far. NaN never becomes an extreme, and the first of equals wins.
template <int REDUCER, class Value> struct Partial {
  static constexpr bool IS_SUM = REDUCER < LARGEST;
  static constexpr i64 NOWHERE = ~0ull >> 1;
  Value value = IS_SUM ? 0 : REDUCER == LARGEST ? -LARGEST_FLOAT : LARGEST_FLOAT;
  i64 index = NOWHERE;

  static Value term(const Reduction& op, i64 at) {
    const Value x = op.x[at];
    if constexpr (REDUCER == SUM_OF_PRODUCTS) return x * op.y[at];
    return REDUCER == SUM_OF_SQUARES ? x * x : REDUCER == SUM_OF_MAGNITUDES && x < 0 ? -x : x;
  }

  void take(Value other, i64 position) {
    if constexpr (IS_SUM) value += other;
    else if ((REDUCER == LARGEST ? other > value : other < value) || (other == value && position < index))
      value = other, index = position;
  }

  void finish(const Reduction& op, i64 j) const {
    const Value result = op.scale * (op.wants_index ? Value(index == NOWHERE ? 0 : index) : value);
    op.out[j] = op.keep == 0 ? result : result + op.keep * op.out[j];
  }
};
