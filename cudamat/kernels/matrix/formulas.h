// The elementwise formulas of matrices: x and v are the operands, and a, b and c are coefficients.
#pragma once
#include "common/philox.h"
#include "common/safe_squares.h"

enum Formula {
  ASSIGN,
  ADD,
  SUBTRACT,
  MULTIPLY,
  DIVIDE,
  ADD_MULTIPLE,
  ADD_SIGN,
  LESS,
  LESS_OR_EQUAL,
  GREATER,
  GREATER_OR_EQUAL,
  EQUAL,
  MINIMUM,
  MAXIMUM,
  UPPER_BOUND,
  LOWER_BOUND,
  CLIP,
  SIGN,
  RECIPROCAL,
  ABSOLUTE,
  ROUND_UP,
  ROUND_DOWN,
  SQUARE_ROOT,
  SUBTRACT_FROM,
  DIVIDE_INTO,
  SOFT_THRESHOLD,
  LOGISTIC_SLOPE,
  TANH_SLOPE,
  RELU_SLOPE,
  CORRECT,
  ROOT_MEAN_SQUARE,
  DROP,
  ABOVE_DRAW,
  BELOW_HALF_RAISED,
  NOT_EQUAL,
  MINIMUM_OR_NAN,
  MAXIMUM_OR_NAN,
  SIGN_OR_NAN,
  ROUND,
  TRUNCATE,
  IF_TRUE,
  IF_FALSE,
  // These cost several times as much as those above.
  POWER,
  EXP,
  LOG,
  SIGMOID,
  TANH,
  SINE,
  COSINE,
  SOFTPLUS,
  GAMMA,
  LOG_GAMMA,
  SOFTPLUS_SLOPE,
  SINE_SLOPE,
  COSINE_SLOPE,
  SQUASH,
  CROSS_ENTROPY,
  BERNOULLI_CROSS_ENTROPY,
  ADD_GUMBEL,
  DIVIDE_BY_EXPONENTIAL,
  FLOOR_DIVIDE,
  REMAINDER,
  LOG_1_PLUS,
  EXP_MINUS_1,
  LOG_2,
  LOG_10,
  TAN,
  ARC_SINE,
  ARC_COSINE,
  ARC_TANGENT,
  SINH,
  COSH,
  HYPOT,
  FORMULA_COUNT
};

// How v is broadcast: it is a scalar, a matrix like x, a column vector, a row vector, or random numbers.
enum Spread { SCALAR, MATRIX, COLUMN, ROW, UNIFORM, NORMAL, SPREAD_COUNT };

struct Coefficients {
  float a, b, c;
};

// Returns an exponential variate from a uniform one. It is never 0, although u may be 1.
inline float exponential(float u) { return -logf(smaller(u, 1 - 0x1p-24f)); }

inline float sign_of(float x) { return float(x > 0) - float(x < 0); }

// Returns the remainder with the sign of v, as NumPy does.
inline float floored_remainder(float x, float v) {
  const float rest = fmodf(x, v);
  return rest == 0 ? copysignf(0, v) : (rest < 0) != (v < 0) ? rest + v : rest;
}

// Returns the quotient that goes with that remainder. Rounding x / v down would give 1 // 0.1 = 10.
inline float floored_quotient(float x, float v) {
  const float rest = fmodf(x, v), near = (x - rest) / v - float(rest != 0 && (rest < 0) != (v < 0));
  return v == 0 ? x / v : near == 0 ? copysignf(0, x / v) : floorf(near) + float(near - floorf(near) > 0.5f);
}

inline float apply_formula(int formula, float x, float v, Coefficients coefficients) {
  const float a = coefficients.a;
  switch (formula) {
    case ASSIGN: return v;
    case ADD: return x + v;
    case SUBTRACT: return x - v;
    case MULTIPLY: return x * v;
    case DIVIDE: return x / v;
    case ADD_MULTIPLE: return x + a * v;
    case ADD_SIGN: return x + a * sign_of(v);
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
    case SUBTRACT_FROM: return v - x;
    case DIVIDE_INTO: return v / x;
    case SOFT_THRESHOLD: return sign_of(x) * larger(fabsf(x) - v, 0.f);
    case LOGISTIC_SLOPE: return x * v * (1 - v);
    case TANH_SLOPE: return x * (1 - v * v);
    case RELU_SLOPE: return x * (v > 0);
    case CORRECT: return x * (v >= a) + (1 - x) * (v < a);
    case ROOT_MEAN_SQUARE: return weighted_hypot(a, x, 1 - a, v);
    case DROP: return v > a ? coefficients.c * x : coefficients.b;
    case ABOVE_DRAW: return v <= x;  // A draw may be 1, and a probability of 1 must succeed even then.
    case BELOW_HALF_RAISED: return v <= (1 + x) / 2;
    case NOT_EQUAL: return x != v;
    case MINIMUM_OR_NAN: return x < v || x != x ? x : v;
    case MAXIMUM_OR_NAN: return x > v || x != x ? x : v;
    case SIGN_OR_NAN: return x != x ? x : sign_of(x);
    case ROUND: return rintf(x);
    case TRUNCATE: return truncf(x);
    case IF_TRUE: return x != 0 ? v : -0.f;  // Adding -0 changes no number, so the sum of these two selects.
    case IF_FALSE: return x == 0 ? v : -0.f;
    case POWER: return powf(x, v);
    case EXP: return expf(x);
    case LOG: return logf(x + v);
    case SIGMOID: return sigmoid(x);
    case TANH: return tanhf(x);
    case SINE: return sinf(x);
    case COSINE: return cosf(x);
    case GAMMA: return tgammaf(x);
    case LOG_GAMMA: return lgammaf(x);
    case SOFTPLUS_SLOPE: return x * -expm1f(-v);
    case SINE_SLOPE: return x * cosf(v);
    case COSINE_SLOPE: return x * -sinf(v);
    case SQUASH: return tanhf(v * x / 2);
    case CROSS_ENTROPY: return -x * logf(v + a);
    case BERNOULLI_CROSS_ENTROPY: return -x * logf(v + a) - (1 - x) * logf(1 - v + a);
    case ADD_GUMBEL: return x - logf(exponential(v));
    case DIVIDE_BY_EXPONENTIAL: return x / exponential(v);
    case FLOOR_DIVIDE: return floored_quotient(x, v);
    case REMAINDER: return floored_remainder(x, v);
    case LOG_1_PLUS: return log1pf(x);
    case EXP_MINUS_1: return expm1f(x);
    case LOG_2: return log2f(x);
    case LOG_10: return log10f(x);
    case TAN: return tanf(x);
    case ARC_SINE: return asinf(x);
    case ARC_COSINE: return acosf(x);
    case ARC_TANGENT: return atan2f(x, v);
    case SINH: return sinhf(x);
    case COSH: return coshf(x);
    case HYPOT: return hypotf(x, v);
    default: return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x)));
  }
}

// out = formula(x, v) + keep * out, over a column-major matrix. With keep = 0, out is not read.
// The spread says which of `v`, `scalar` and `random` gives v. Any operand may be `out` itself.
struct Elementwise {
  const float *x, *v;
  float* out;
  i64 rows, size;
  float scalar, keep;
  Coefficients coefficients;
  Random random;
};

constexpr int MAX_BATCHED = 12;

struct Batch {
  int count;
  u8 formulas[MAX_BATCHED], spreads[MAX_BATCHED];
  Elementwise ops[MAX_BATCHED];
};
