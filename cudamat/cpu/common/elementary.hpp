// The rest of libm's common functions, without calls or branches. Each is within about 2 ulp on the domain that its
// comment gives, with or without fused multiply-adds. The polynomials are minimax fits of the relative error.
#pragma once
#include "common/vector_math.hpp"

struct Elementary : VectorMath {
  static constexpr float MIN_NORMAL = 0x1p-126f, MAX_EXPONENT = 88, MAX_ANGLE = 0x1p20f, MAX_POWER = 0x1p22f;

  // It needs x <= MAX_EXPONENT.
  static float expm1(float x) {
    const auto [series, biased, r] = reduced(larger(x, narrow_range[0]));
    const float scale = as<float>(biased << 23);
    const float p = polynomial(r, 0.5f, 0.166666657f, 0.0416664928f, 0.00833354332f, 0.00139323471f, 0.000197642599f);
    return copysignf(scale * (r + r * r * p) + (scale - 1), x);
  }

  // It takes any x.
  static float tanh(float x) {
    const float a = fabsf(x), z = x * x;
    const float p = polynomial(z, -0.333332837f, 0.133314863f, -0.0537431724f, 0.0206497088f, -0.00571620278f);
    const float near = a + a * z * p, far = 1 - 2 / (positive_exp(smaller(a + a, narrow_range[1])) + 1);
    return copysignf(a < 0.625f ? near : far, x);
  }

  // Both need |x| <= MAX_EXPONENT.
  static float sinh(float x) {
    const float a = fabsf(x), z = x * x, power = positive_exp(a);
    const float near = a + a * z * polynomial(z, 0.166666672f, 0.00833331142f, 0.000198426351f, 2.78392508e-06f);
    return copysignf(a < 1 ? near : 0.5f * (power - 1 / power), x);
  }
  static float cosh(float x) {
    const float power = positive_exp(fabsf(x));
    return 0.5f * (power + 1 / power);
  }

  // The three logarithms need a positive, normal and finite x.
  static float log(float x) { return logarithm(x).in_base_e(); }
  static float log2(float x) {
    constexpr float HIGH = 1.44269502f, LOW = 1.92596299e-8f;
    const auto [e, f, rest] = logarithm(x);
    return e + (f * HIGH + (rest * HIGH + f * LOW));
  }
  static float log10(float x) {
    constexpr float HIGH = 0.434294492f, LOW = -1.01030501e-8f, OF_2_HIGH = 0x1.344p-2f, OF_2_LOW = 4.60503898e-6f;
    const auto [e, f, rest] = logarithm(x);
    return e * OF_2_HIGH + (f * HIGH + (rest * HIGH + (f * LOW + e * OF_2_LOW)));
  }

  // It needs a finite x above -1.
  static float log1p(float x) {
    const float sum = 1 + x;
    Logarithm parts = logarithm(sum);
    parts.rest += (x - (sum - 1)) / sum;  // This restores what the sum has rounded away.
    return copysignf(parts.in_base_e(), x);
  }

  // Returns y * log2(|x|), clamped. It is the first half of `pow`, and runs faster in a loop of its own.
  static double log2_of_power(float x, float y) {
    const auto [e, mantissa] = split(fabsf(x));
    const double s = (double(mantissa) - 1) / (double(mantissa) + 1);
    const double p =
        polynomial(s * s, 2.885390081792, 0.9617966724458, 0.5770836971056, 0.4116675548109, 0.3408090426851);
    return smaller(larger(y * (e + s * p), power_range[0]), power_range[1]);
  }

  // Returns 2^t for a t from `log2_of_power`. It works in float64, so that a result such as 3^4 is exact.
  static float power_from_log2(double t) {
    const double shifted = t + ROUNDER_64, r = t - (shifted - ROUNDER_64);
    const double series = polynomial(r, 1.0, 0.693147202856, 0.2402264791372, 0.05550332469865, 0.009618437345364,
                                     0.00133988747846, 0.000153533655167);
    return as<double>(as<u64>(series) + (as<u64>(shifted) << 52));
  }

  // It needs t = log2_of_power(x, y), |y| < MAX_POWER, and either a normal and finite x, or x = 0 and y > 0.
  static float pow(float x, float y, double t) {
    const float power = power_from_log2(t), magnitude = x == 0 ? 0 : power;
    const float rounded = y + ROUNDER;
    const float with_sign = as<float>(as<u32>(magnitude) | (as<u32>(x) & as<u32>(rounded) << 31));
    return rounded - ROUNDER == y ? with_sign : x < 0 ? NAN : magnitude;
  }

  // All three need |x| <= MAX_ANGLE. They work in float64, which keeps the bits of an x near a multiple of pi / 2.
  static float sin(float x) {
    const double shifted = x * (1 / PI_64) + ROUNDER_64;
    return signed_sine(minus_half_turns(x, shifted - ROUNDER_64), shifted);
  }
  static float cos(float x) {
    const double shifted = (x * (1 / PI_64) + 0.5) + ROUNDER_64;
    return signed_sine(minus_half_turns(x, shifted - ROUNDER_64 - 0.5), shifted);
  }
  static float tan(float x) {
    const double shifted = x * (2 / PI_64) + ROUNDER_64, r = minus_half_turns(x, 0.5 * (shifted - ROUNDER_64));
    // The two make a Pade approximant of tan(r). An odd quadrant takes the negative reciprocal.
    const double top = r * polynomial(r * r, 945.0, -105.0, 1.0), bottom = polynomial(r * r, 945.0, -420.0, 15.0);
    const u64 odd = as<u64>(shifted) & 1, swap = (as<u64>(top) ^ as<u64>(bottom)) & (0 - odd);
    return as<double>(as<u64>(top) ^ swap ^ odd << 63) / as<double>(as<u64>(bottom) ^ swap);
  }

  // Both take any x.
  static float asin(float x) {
    const auto [s, rest] = arc(fabsf(x));
    return copysignf(is_near_zero(x) ? s + rest : (HALF_PI - 2 * s) - (2 * rest - HALF_PI_LOW), x);
  }
  static float acos(float x) {
    const auto [s, rest] = arc(fabsf(x));
    const float near = HALF_PI - (x + (copysignf(rest, x) - HALF_PI_LOW));
    return is_near_zero(x) ? near : 2 * (x > 0 ? s + rest : HALF_PI - (s + (rest - HALF_PI_LOW)));
  }

  // It needs finite operands that are not both 0.
  static float atan2(float y, float x) {
    const float up = fabsf(y), across = fabsf(x), t = smaller(up, across) / larger(up, across), z = t * t;
    const float p = polynomial(z, -0.333333015f, 0.199986294f, -0.142651513f, 0.109571025f, -0.0841812119f,
                               0.058212325f, -0.0314341411f, 0.0110531384f, -0.00182473927f);
    const float flat = t + t * z * p, acute = up > across ? HALF_PI - (flat - HALF_PI_LOW) : flat;
    return copysignf(x < 0 ? 2 * HALF_PI - (acute - 2 * HALF_PI_LOW) : acute, y);
  }

 private:
  static constexpr float HALF_PI = 1.57079637f, HALF_PI_LOW = -4.37113901e-8f;
  static constexpr double PI_64 = 3.141592653589793;
  // A sum with either is rounded to an integer, which is in its low bits.
  static constexpr float ROUNDER = 0x1.8p23f;
  static constexpr double ROUNDER_64 = 0x1.8p52;
  static inline double power_range[2] = {-200, 200};  // It is a variable for the same reason as `narrow_range`.

  template <class To, class From> static To as(From value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
  }

  // Works like `narrow_exp`, for an x from 0 to 89.
  static float positive_exp(float x) {
    const auto [series, biased, r] = reduced(x);
    return series * as<float>(biased << 23);
  }

  // Describes x = 2^exponent * mantissa, with a mantissa from sqrt(1/2) to sqrt(2).
  struct Split {
    int exponent;
    float mantissa;
  };

  static Split split(float x) {
    const int exponent = int(as<u32>(x) - as<u32>(0.707106781f)) >> 23;
    return {exponent, as<float>(as<u32>(x) - (u32(exponent) << 23))};
  }

  // Describes ln(x) = e * ln(2) + f + rest, where e and f are exact.
  struct Logarithm {
    float e, f, rest;

    float in_base_e() const { return e * LN2_HIGH + (f + (rest + e * LN2_LOW)); }
  };

  static Logarithm logarithm(float x) {
    const auto [exponent, mantissa] = split(x);
    const float f = mantissa - 1;
    const float p = polynomial(f, -0.499999881f, 0.333333254f, -0.250016034f, 0.200020075f, -0.166086674f, 0.141809359f,
                               -0.13245289f, 0.129109621f, -0.0762456283f);
    return {float(exponent), f, f * f * p};
  }

  // Returns x - count * pi. The high part of pi is short enough for its product to be exact.
  static double minus_half_turns(double x, double count) {
    return x - count * 0x1.921fb544p1 - count * 1.2154201013012384e-10;
  }

  // Returns sin(r) for |r| <= pi / 2, negated if the integer in `shifted` is odd.
  static float signed_sine(double r, double shifted) {
    const double p = polynomial(r * r, 1.0, -0.1666665954318, 0.008333066044966, -1.980958719372e-4, 2.605743968628e-6);
    return as<double>(as<u64>(r * p) ^ as<u64>(shifted) << 63);
  }

  static bool is_near_zero(float x) { return fabsf(x) <= 0.5f; }

  // Describes s + rest, which is asin(a) for an `a` near 0, and acos(a) / 2 for any other.
  struct Arc {
    float s, rest;
  };

  static Arc arc(float a) {
    const float z = smaller(0.5f - 0.5f * a, a * a), root = sqrtf(z), s = is_near_zero(a) ? a : root;
    return {s, s * z * polynomial(z, 0.166667536f, 0.0749525204f, 0.0454760417f, 0.0241520926f, 0.0422117971f)};
  }
};
