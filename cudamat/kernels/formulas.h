// The elementwise formulas of matrices: x and v are the operands, and `a` is a coefficient.
#pragma once
#include "portable.h"

enum Formula {
  ASSIGN, ADD, SUBTRACT, MULTIPLY, DIVIDE, ADD_MULTIPLE, ADD_SIGN, POWER,
  LESS, LESS_OR_EQUAL, GREATER, GREATER_OR_EQUAL, EQUAL, MINIMUM, MAXIMUM, UPPER_BOUND, LOWER_BOUND, CLIP,
  SIGN, RECIPROCAL, ABSOLUTE, ROUND_UP, ROUND_DOWN, SQUARE_ROOT, EXP, LOG, SIGMOID, TANH, SINE, COSINE, SOFTPLUS,
  FORMULA_COUNT
};

// What v is: one number, a matrix like x, or a vector that serves every column or every row.
enum Spread { SCALAR, MATRIX, COLUMN, ROW, SPREAD_COUNT };

inline float sign_of(float x) { return float(x > 0) - float(x < 0); }

inline float apply_formula(int formula, float x, float v, float a) {
  switch (formula) {
    case ASSIGN: return v;
    case ADD: return x + v;
    case SUBTRACT: return x - v;
    case MULTIPLY: return x * v;
    case DIVIDE: return x / v;
    case ADD_MULTIPLE: return x + a * v;
    case ADD_SIGN: return x + a * sign_of(v);
    case POWER: return powf(x, v);
    case LESS: return x < v;
    case LESS_OR_EQUAL: return x <= v;
    case GREATER: return x > v;
    case GREATER_OR_EQUAL: return x >= v;
    case EQUAL: return x == v;
    case MINIMUM: return v < x || x != x ? v : x;
    case MAXIMUM: return v > x || x != x ? v : x;
    case UPPER_BOUND: return x > v ? v : x;
    case LOWER_BOUND: return x < v ? v : x;
    case CLIP: return x > v ? v : x < -v ? -v : x;
    case SIGN: return sign_of(x);
    case RECIPROCAL: return 1 / x;
    case ABSOLUTE: return fabsf(x);
    case ROUND_UP: return ceilf(x);
    case ROUND_DOWN: return floorf(x);
    case SQUARE_ROOT: return sqrtf(x);
    case EXP: return expf(x);
    case LOG: return logf(x + v);
    case SIGMOID: return 1 / (1 + expf(-x));
    case TANH: return tanhf(x);
    case SINE: return sinf(x);
    case COSINE: return cosf(x);
    default: return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x)));
  }
}

// out = formula(x, v, a) + keep * out, over a column-major matrix. With keep = 0, out is not read.
// `v` is null for a SCALAR, which is `scalar`. Any operand may be `out` itself.
struct Elementwise {
  const float *x, *v;
  float* out;
  i64 rows, size;
  float scalar, a, keep;
};
