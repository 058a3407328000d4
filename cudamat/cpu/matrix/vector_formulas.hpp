// Vectorized versions of the formulas that otherwise call libm for each element.
#pragma once
#include "matrix/formulas.h"

// Consecutive elements of an elementwise op. If `v` is null, `scalar` is the operand. An operand may be `out` itself.
struct ElementRun {
  const float *x, *v;
  float* out;
  i64 length;
  float scalar;
  Coefficients coefficients;
};

constexpr bool has_vector_formula(int formula) {
  switch (formula) {
    case POWER:
    case EXP:
    case EXP_MINUS_1:
    case SIGMOID:
    case SOFTPLUS:
    case SOFTPLUS_SLOPE:
    case TANH:
    case SQUASH:
    case SINH:
    case COSH:
    case LOG:
    case LOG_2:
    case LOG_10:
    case LOG_1_PLUS:
    case CROSS_ENTROPY:
    case BERNOULLI_CROSS_ENTROPY:
    case SINE:
    case COSINE:
    case TAN:
    case SINE_SLOPE:
    case COSINE_SLOPE:
    case ARC_SINE:
    case ARC_COSINE:
    case ARC_TANGENT: return true;
    default: return false;
  }
}

// Applies a formula that `has_vector_formula`. An element's result does not depend on its place in the run.
void apply_vector_formula(int formula, const ElementRun& run);
