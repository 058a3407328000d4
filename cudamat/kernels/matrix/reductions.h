// Reductions of a matrix along one axis.
#pragma once
#include "common/portable.h"

// LARGEST and SMALLEST skip NaN, and start from the finite extremes, as in upstream cudamat. The next two are NumPy's.
enum Reducer {
  SUM,
  SUM_OF_SQUARES,
  SUM_OF_MAGNITUDES,
  SUM_OF_PRODUCTS,
  LARGEST,
  SMALLEST,
  LARGEST_OR_NAN,
  SMALLEST_OR_NAN,
  REDUCER_COUNT
};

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

// A partial result. The first index wins ties.
template <int REDUCER, class Value> struct Partial {
  static constexpr bool IS_SUM = REDUCER < LARGEST;
  static constexpr bool MULTIPLIES = REDUCER == SUM_OF_SQUARES || REDUCER == SUM_OF_PRODUCTS;
  static constexpr bool IS_LARGEST = REDUCER == LARGEST || REDUCER == LARGEST_OR_NAN;
  static constexpr bool KEEPS_NAN = REDUCER >= LARGEST_OR_NAN;
  static constexpr i64 NO_INDEX = ~0ull >> 1;
  Value value = IS_SUM ? 0 : IS_LARGEST ? -MAX_FLOAT : MAX_FLOAT;
  i64 index = NO_INDEX;

  static Value term(Value x, Value y) { return MULTIPLIES ? x * y : REDUCER == SUM_OF_MAGNITUDES && x < 0 ? -x : x; }

  static Value term(const Reduction& op, i64 at) {
    return term(op.x[at], (REDUCER == SUM_OF_PRODUCTS ? op.y : op.x)[at]);
  }

  void take(Value other, i64 position) {
    if constexpr (IS_SUM) {
      value += other;
    } else {
      bool wins = (IS_LARGEST ? other > value : other < value) || (other == value && position < index);
      if constexpr (KEEPS_NAN) {
        wins |= index == NO_INDEX || (other != other && (value == value || position < index));
        wins &= position != NO_INDEX;
      }
      if (wins) value = other, index = position;
    }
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
