// Reductions of a matrix along one axis.
#pragma once
#include "common/portable.h"

enum Reducer { SUM, SUM_OF_SQUARES, SUM_OF_MAGNITUDES, SUM_OF_PRODUCTS, LARGEST, SMALLEST, REDUCER_COUNT };

// What a reduction writes. EXACT is a double for a sum or an i64 index for an extreme, and ignores `scale` and `keep`.
enum Outcome { FLOAT_VALUE, FLOAT_INDEX, EXACT };

// out[j] = scale * (the reduction of x[j * across + i * along] over i < length) + keep * out[j], for j < count.
// `y` is laid out like x, for SUM_OF_PRODUCTS.
struct Reduction {
  const float *x, *y;
  void* out;
  i64 count, length, across, along;
  float scale, keep;
  int outcome;
  int team;  // Only reduce.cu reads this field and those below.
  i64 splits, chunk;
  void* partials;
};

// A partial result. NaN never becomes an extreme, and the first index wins ties.
template <int REDUCER, class Value> struct Partial {
  static constexpr bool IS_SUM = REDUCER < LARGEST;
  static constexpr bool MULTIPLIES = REDUCER == SUM_OF_SQUARES || REDUCER == SUM_OF_PRODUCTS;
  static constexpr i64 NO_INDEX = ~0ull >> 1;
  Value value = IS_SUM ? 0 : REDUCER == LARGEST ? -MAX_FLOAT : MAX_FLOAT;
  i64 index = NO_INDEX;

  static Value term(Value x, Value y) { return MULTIPLIES ? x * y : REDUCER == SUM_OF_MAGNITUDES && x < 0 ? -x : x; }

  static Value term(const Reduction& op, i64 at) {
    return term(op.x[at], (REDUCER == SUM_OF_PRODUCTS ? op.y : op.x)[at]);
  }

  void take(Value other, i64 position) {
    if constexpr (IS_SUM) value += other;
    else if ((REDUCER == LARGEST ? other > value : other < value) || (other == value && position < index))
      value = other, index = position;
  }

  void finish(const Reduction& op, i64 j) const {
    const i64 position = index == NO_INDEX ? 0 : index;
    if (op.outcome == EXACT) {
      if constexpr (IS_SUM) static_cast<double*>(op.out)[j] = value;
      else static_cast<i64*>(op.out)[j] = position;
      return;
    }
    float& out = static_cast<float*>(op.out)[j];
    const Value result = op.scale * (!IS_SUM && op.outcome == FLOAT_INDEX ? Value(position) : value);
    out = op.keep == 0 ? result : result + op.keep * out;
  }
};
