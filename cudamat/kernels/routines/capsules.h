// Capsules: columns whose length is squashed by the ratio of Bessel functions I1 / I0.
#pragma once
#include "routines/routine.h"

namespace routines {

// Returns I1(x) / (x * I0(x)), by a continued fraction or, for large x, the asymptotic series. Both are accurate to
// float32.
inline float bessel_ratio_per_unit(float x) {
  if (fabsf(x) > 24) {
    const float r = 1 / fabsf(x);
    return r * (1 - r * (0.5f + r * (0.125f + r * (0.125f + r * (25 / 128.f)))));
  }
  float result = 0;
  for (int j = 32; j > 0; --j) result = 1 / (2 * j + x * x * result);
  return result;
}

inline float bessel_ratio_of(float x) { return fabsf(x) > 1e9f ? x > 0 ? 1 : -1 : x * bessel_ratio_per_unit(x); }

inline void bessel_ratio(Cell cell, Reusable x, float* out) { out[cell.at] = bessel_ratio_of(x[cell.at]); }
ROUTINE(bessel_ratio);

inline void bessel_fraction(Cell cell, Reusable x, float* out, float order, i64 steps) {
  const float value = x[cell.at];
  float r = 2 * (order + steps) / value;
  for (i64 j = steps - 1; j > 0; --j) r = 2 * (order + j) / value + 1 / r;
  out[cell.at] = 1 / r;
}
ROUTINE(bessel_fraction);

template <class A, class B> inline double column_dot(Team team, A x, B y, i64 rows) {
  double sum = 0;  // A product of floats may be beyond a float's range.
  for (i64 i = team.rank; i < rows; i += team.size)
    sum += double(x[i + rows * team.column]) * y[i + rows * team.column];
  return team.sum(sum);
}

inline void squash_capsules(Team team, Reusable x, float* out, float* lengths, float* ratios, i64 rows) {
  const double length = sqrt(column_dot(team, x, x, rows));
  const float scale = length > 1e9 ? 1 / length : bessel_ratio_per_unit(length);
  for (i64 i = team.rank; i < rows; i += team.size) out[i + rows * team.column] = scale * x[i + rows * team.column];
  if (team.rank == 0) lengths[team.column] = length, ratios[team.column] = bessel_ratio_of(length);
}
ROUTINE(squash_capsules);

// x is the gradient of the squashed capsules y. A capsule of length 0 gets the formula's limit.
inline void capsules_gradient(Team team, Reusable x, Reusable y, const float* lengths, const float* ratios, float* out,
                              i64 rows, float cost, float scale) {
  const double l = lengths[team.column], f = ratios[team.column], product = column_dot(team, x, y, rows);
  const double slope = l == 0 ? 0.5 : f / l, sparsity = cost * l / (f * (double(scale) * scale + l * l));
  const float of_x = slope, of_y = l == 0 ? 0 : product / f * ((1 - f * f - slope) / f - 1 / l) + sparsity;
  for (i64 i = team.rank; i < rows; i += team.size) {
    const i64 at = i + rows * team.column;
    out[at] = of_x * x[at] + of_y * y[at];
  }
}
ROUTINE(capsules_gradient);

}  // namespace routines
