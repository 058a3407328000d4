// Helpers for norm_across.cu and norm_window.cu. Constant: TEXTURED, which chooses how every input is read.
#pragma once
#include "norm/local_norm.h"

inline float read(const Source& source, i64 at) {
  if constexpr (TEXTURED) return tex1Dfetch<float>(source.texture, int(at));
  else return __ldg(source.data + at);
}

// Powers are computed from these two, to about 1e-6. powf would take longer than moving the data does.
inline float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}

inline float factor_of(float denominator, float power) {
  return power == 0 ? 1 : fast_exp2(-power * fast_log2(denominator));
}
