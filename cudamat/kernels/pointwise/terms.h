// The formulas of ops/broadcast.py: the term that up to four operands give, and how a reduction combines terms.
#pragma once
#include "common/portable.h"

// These mirror ops/broadcast.py, which explains each.
enum class Term {
  COPY,
  MULTIPLY,
  ADD,
  SUBTRACT,
  DIVIDE,
  POWER,
  MAXIMUM,
  MINIMUM,
  PRELU,
  DIVISOR_GRADIENT,
  BASE_GRADIENT,
  EXPONENT_GRADIENT,
  LARGER_GRADIENT,
  PRELU_GRADIENT,
  SLOPE_GRADIENT,
  EQUAL,
  WHERE_EQUAL,
  DIVIDE_OR_ZERO,
  SQUARED_DEVIATION,
  SCALED_DEVIATION,
  COUNT
};
enum class Combine { SUM, MAXIMUM, MINIMUM };

// The bits of a set of axes.
constexpr int IMAGE_AXIS = 1, HEIGHT_AXIS = 2, WIDTH_AXIS = 4, CHANNEL_AXIS = 8;

// These return NaN if either operand is NaN.
inline float maximum_of(float a, float b) { return a > b || a != a ? a : b; }
inline float minimum_of(float a, float b) { return a < b || a != a ? a : b; }

inline float term_of(Term term, float a, float b, float c, float d) {
  switch (term) {
    case Term::MULTIPLY: return a * b;
    case Term::ADD: return a + b;
    case Term::SUBTRACT: return a - b;
    case Term::DIVIDE: return a / b;
    case Term::POWER: return powf(a, b);
    case Term::MAXIMUM: return maximum_of(a, b);
    case Term::MINIMUM: return minimum_of(a, b);
    case Term::PRELU: return a < 0 ? b * a : a;
    case Term::DIVISOR_GRADIENT: return -c * (a / b / b);
    case Term::BASE_GRADIENT: return b == 0 ? 0 : c * (b * powf(a, b - 1));
    case Term::EXPONENT_GRADIENT: return a == 0 && b >= 0 ? 0 : c * (powf(a, b) * logf(a));
    case Term::LARGER_GRADIENT: return a < b ? 0 : a == b ? 0.5f * c : c;
    case Term::PRELU_GRADIENT: return a > 0 ? c : b * c;
    case Term::SLOPE_GRADIENT: return a > 0 ? 0 : a * c;
    case Term::EQUAL: return a == b ? 1.f : 0.f;
    case Term::WHERE_EQUAL: return a == b ? c : 0;
    case Term::DIVIDE_OR_ZERO: return b == 0 ? 0 : a / b;
    case Term::SQUARED_DEVIATION: return (a - b - c) * (a - b - c);
    case Term::SCALED_DEVIATION: return (a - b - c) * d;
    default: return a;
  }
}

inline float combined(Combine combine, float total, float term) {
  return combine == Combine::SUM       ? total + term
         : combine == Combine::MAXIMUM ? maximum_of(total, term)
                                       : minimum_of(total, term);
}

// Returns the result for no terms.
inline float identity_of(Combine combine) {
  const u32 bits = combine == Combine::SUM ? 0 : combine == Combine::MAXIMUM ? 0xFF800000 : 0x7F800000;
  float identity;
  memcpy(&identity, &bits, sizeof identity);
  return identity;
}
