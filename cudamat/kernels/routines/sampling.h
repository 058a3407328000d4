// Rejection sampling, which needs several random numbers per element.
#pragma once
#include "routines/routine.h"

namespace routines {

constexpr int MAX_ATTEMPTS = 100;

struct Uniforms {
  RandomBits bits;

  // Returns a uniform number in (0, 1).
  double operator[](int i) const { return (bits.word[i] + 0.5) * 0x1p-32; }
};

inline Uniforms uniforms(Random random, Cell cell, int attempt) {
  return {random.bits(cell.at * MAX_ATTEMPTS + attempt)};
}

inline double poisson_by_inversion(double rate, double u) {
  int count = 0;
  for (double term = exp(-rate); u > term && count < MAX_ATTEMPTS; term *= rate / ++count) u -= term;
  return count;
}

// Draws by transformed rejection (Hörmann, 1993), for rates of 10 or more.
inline double poisson_by_rejection(double rate, Random random, Cell cell) {
  const double b = 0.931 + 2.53 * sqrt(rate), a = -0.059 + 0.02483 * b, scale = 1.1239 + 1.1328 / (b - 3.4);
  for (int attempt = 0; attempt < MAX_ATTEMPTS; ++attempt) {
    const Uniforms drawn = uniforms(random, cell, attempt);
    const double u = drawn[0] - 0.5, v = drawn[1], edge = 0.5 - fabs(u);
    const double k = floor((2 * a / edge + b) * u + rate + 0.43);
    if (edge >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2)) return k;
    if (k < 0 || (edge < 0.013 && v > edge)) continue;
    if (log(v * scale / (a / (edge * edge) + b)) <= k * log(rate) - rate - lgamma(k + 1)) return k;
  }
  return rate;
}

inline void draw_poisson(Cell cell, Reusable rates, float* out, Random random) {
  const float rate = rates[cell.at];
  out[cell.at] = !(rate >= 0)       ? not_a_number()
                 : rate < 10        ? poisson_by_inversion(rate, uniforms(random, cell, 0)[0])
                 : rate > MAX_FLOAT ? rate
                                    : poisson_by_rejection(rate, random, cell);
}
ROUTINE(draw_poisson);

// Draws the cosine of a von Mises-Fisher variate (Wood, 1994), from symmetric beta variates (Ulrich, 1984).
inline void draw_vmf(Cell cell, Reusable concentrations, float* out, float dimensions, float tiny, Random random) {
  const double kappa = concentrations[cell.at], freedom = dimensions - 1.0;
  const double b = freedom / (2 * kappa + sqrt(4 * kappa * kappa + freedom * freedom)), peak = (1 - b) / (1 + b);
  const double bound = kappa * peak + freedom * log(1 - peak * peak + tiny);
  double result = kappa == kappa ? 1 : kappa;
  for (int attempt = 0; attempt < MAX_ATTEMPTS; ++attempt) {
    const Uniforms u = uniforms(random, cell, attempt);
    const double radius = dimensions > 2 ? sqrt(1 - pow(u[0], 2 / (freedom - 1))) : 1;
    const double z = (1 + radius * cosf(6.283185307f * float(u[1]))) / 2, w = (1 - (1 + b) * z) / (1 - (1 - b) * z);
    if (kappa * w + freedom * log(1 - peak * w + tiny) - bound >= log(u[2])) {
      result = w;
      break;
    }
  }
  out[cell.at] = result;
}
ROUTINE(draw_vmf);

}  // namespace routines
