// Computes each element with `Elementary`, and then recomputes with libm the few that are outside its domain.
#include "matrix/vector_formulas.hpp"

#include <algorithm>

#include "common/dispatch.hpp"
#include "common/elementary.hpp"
#include "common/vectors.hpp"

namespace {

using Math = Elementary;

// A value that is meaningful only if `is_valid`. Conditions use & and |, because branches prevent vectorization.
struct Attempt {
  float value;
  int is_valid = true;  // A bool here would prevent vectorization too.
};

inline bool is_positive_normal(float x) { return (x >= Math::MIN_NORMAL) & (x <= MAX_FLOAT); }
inline bool is_moderate_angle(float x) { return fabsf(x) <= Math::MAX_ANGLE; }

// Mirrors `apply_formula`. Only POWER reads `log2_of_power`.
template <int FORMULA> inline Attempt attempt(float x, float v, float a, const double& log2_of_power) {
  switch (FORMULA) {
    case POWER:
      return {Math::pow(x, v, log2_of_power),
              (is_positive_normal(fabsf(x)) | ((x == 0) & (v > 0))) & (fabsf(v) < Math::MAX_POWER)};
    case EXP: return {Math::exp(x)};
    case EXP_MINUS_1: return {Math::expm1(x), x <= Math::MAX_EXPONENT};
    case SIGMOID: return {1 / (1 + Math::exp(-x))};
    case SOFTPLUS: return {(x > 0 ? x : 0) + Math::log1p(Math::exp(-fabsf(x))), x == x};
    case SOFTPLUS_SLOPE: return {x * -Math::expm1(-v), -v <= Math::MAX_EXPONENT};
    case TANH: return {Math::tanh(x)};
    case SQUASH: return {Math::tanh(v * x / 2)};
    case SINH: return {Math::sinh(x), fabsf(x) <= Math::MAX_EXPONENT};
    case COSH: return {Math::cosh(x), fabsf(x) <= Math::MAX_EXPONENT};
    case LOG: return {Math::log(x + v), is_positive_normal(x + v)};
    case LOG_2: return {Math::log2(x), is_positive_normal(x)};
    case LOG_10: return {Math::log10(x), is_positive_normal(x)};
    case LOG_1_PLUS: return {Math::log1p(x), is_positive_normal(1 + x)};
    case CROSS_ENTROPY: return {-x * Math::log(v + a), is_positive_normal(v + a)};
    case BERNOULLI_CROSS_ENTROPY:
      return {-x * Math::log(v + a) - (1 - x) * Math::log(1 - v + a),
              is_positive_normal(v + a) & is_positive_normal(1 - v + a)};
    case SINE: return {Math::sin(x), is_moderate_angle(x)};
    case COSINE: return {Math::cos(x), is_moderate_angle(x)};
    case TAN: return {Math::tan(x), is_moderate_angle(x)};
    case SINE_SLOPE: return {x * Math::cos(v), is_moderate_angle(v)};
    case COSINE_SLOPE: return {x * -Math::sin(v), is_moderate_angle(v)};
    case ARC_SINE: return {Math::asin(x)};
    case ARC_COSINE: return {Math::acos(x)};
    case ARC_TANGENT: return {Math::atan2(x, v), is_positive_normal(fabsf(x) + fabsf(v))};
    default: return {0, false};
  }
}

// Returns whether every attempt at the formula is valid.
constexpr bool takes_any(int formula) { return formula == EXP || formula == SIGMOID || formula == TANH; }

// One loop over whole blocks computes all elements, the last few in a padded copy. Separate code for those could round
// differently, and then results would depend on where the threads' ranges end.
template <int FORMULA> inline void apply_in_chunks(const ElementRun run) {
  constexpr int BLOCK = 16, CHUNK = 512;
  alignas(64) float scalars[CHUNK], saved_x[CHUNK], saved_v[CHUNK], last_x[BLOCK] = {}, last_v[BLOCK] = {};
  alignas(64) int is_invalid[CHUNK];
  alignas(64) double logs[CHUNK];
  if (!run.v) std::fill_n(scalars, smaller<i64>(run.length, CHUNK), run.scalar);
  for (i64 at = 0, count; at < run.length; at += count) {
    const i64 left = run.length - at;
    count = left < BLOCK ? left : smaller<i64>(left / BLOCK * BLOCK, CHUNK);
    const float *x = run.x + at, *v = run.v ? run.v + at : scalars;
    float* out = run.out + at;
    if (count < BLOCK) {
      std::copy_n(x, count, last_x), std::copy_n(v, count, last_v);
      x = out = last_x, v = last_v;
    }
    const i64 padded = ceil_div<i64>(count, BLOCK) * BLOCK;
    if constexpr (FORMULA == POWER) {
      int any_is_unusual = count < BLOCK;
#pragma omp simd reduction(| : any_is_unusual)
      for (i64 i = 0; i < padded; ++i) {
        logs[i] = Math::log2_of_power(x[i], v[i]);
        any_is_unusual |= !(is_positive_normal(x[i]) & (fabsf(v[i]) < Math::MAX_POWER));
      }
      if (!any_is_unusual) {  // These results are the same as those below, without the work on signs and zeros.
#pragma omp simd
        for (i64 i = 0; i < count; ++i) out[i] = Math::power_from_log2(logs[i]);
        continue;
      }
    }
    // GCC does not vectorize a loop that declares a struct in its own body.
    const auto compute = [&](i64 i) {
      const Attempt result = attempt<FORMULA>(x[i], v[i], run.coefficients.a, logs[i]);
      if (!takes_any(FORMULA)) saved_x[i] = x[i], saved_v[i] = v[i], is_invalid[i] = !result.is_valid;
      out[i] = result.value;
      return !result.is_valid;
    };
    int any_is_invalid = 0;
#pragma omp simd reduction(| : any_is_invalid)
    for (i64 i = 0; i < padded; ++i) any_is_invalid |= compute(i);
    for (i64 i = 0; any_is_invalid && i < count; ++i)
      if (is_invalid[i]) out[i] = apply_formula(FORMULA, saved_x[i], saved_v[i], run.coefficients);
    if (count < BLOCK) std::copy_n(last_x, count, run.out + at);
  }
}

// Applies a power that needs no logarithm, and returns false for any other.
bool try_simple_power(const ElementRun& run) {
  const auto apply = [&](auto power) {
    vectorized([power, x = run.x, out = run.out, length = run.length] {
#pragma omp simd
      for (i64 i = 0; i < length; ++i) out[i] = power(x[i]);
    });
    return true;
  };
  if (run.scalar == 1) return apply([](float x) { return x; });
  if (run.scalar == 3) return apply([](double x) { return float(x * x * x); });
  if (run.scalar == -1) return apply([](float x) { return 1 / x; });
  return false;
}

}  // namespace

void apply_vector_formula(int formula, const ElementRun& run) {
  if (formula == POWER && !run.v && try_simple_power(run)) return;
  with_constant<FORMULA_COUNT>(formula, [&](auto chosen) {
    constexpr int FORMULA = decltype(chosen)::value;
    if constexpr (has_vector_formula(FORMULA)) vectorized([&] { apply_in_chunks<FORMULA>(run); });
  });
}
