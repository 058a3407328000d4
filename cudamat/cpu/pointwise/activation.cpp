// Applies an activation or its gradient to a range of values, with the processor's widest vectors.
#include "common/dispatch.hpp"
#include "common/images.hpp"
#include "common/vector_math.hpp"
#include "common/vectors.hpp"

namespace {

// Sets each value to formula(value, other). The last few go through a whole block too, so that a result does not depend
// on its place in the range.
template <class Formula> inline void update(float* values, const float* others, i64 length, Formula formula) {
  constexpr int BLOCK = 16;
  const auto blocks = [&](float* to, const float* from, i64 count) {
#pragma omp simd
    for (i64 i = 0; i < count * BLOCK; ++i) to[i] = formula(to[i], from[i]);
  };
  blocks(values, others, length / BLOCK);
  if (const int left = length % BLOCK) {
    float last[BLOCK] = {}, last_others[BLOCK] = {};
    memcpy(last, values + length - left, left * sizeof(float));
    memcpy(last_others, others + length - left, left * sizeof(float));
    blocks(last, last_others, 1);
    memcpy(values + length - left, last, left * sizeof(float));
  }
}

// Calls body(activation), with the activation as a constant, compiled for the widest vectors.
template <class Body> void specialized(int activation, Body body) {
  with_constant<ACTIVATION_COUNT>(activation, [&](auto kind) { vectorized([=] { body(kind); }); });
}

}  // namespace

void activate_range(int activation, float* values, i64 length, float slope) {
  specialized(activation, [=](auto kind) {
    update(values, values, length, [=](float x, float) { return activate<VectorMath>(kind, x, slope); });
  });
}

void activation_gradient_range(int activation, float* values, const float* saved, i64 length, float keep_prob,
                               float slope) {
  specialized(activation, [=](auto kind) {
    update(values, saved, length, [=](float gradient, float operand) {
      return activation_gradient<VectorMath>(kind, gradient, operand, keep_prob, slope);
    });
  });
}
