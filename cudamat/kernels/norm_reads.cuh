// What the normalisation kernels share. Constant: TEXTURED, which chooses how every input is read.
#pragma once
#include "normalisation.h"

inline float read(const Source& source, i64 at) {
  if constexpr (TEXTURED) return tex1Dfetch<float>(source.texture, int(at));
  else return __ldg(source.data + at);
}

// D^-power, to about 1e-6. powf would take longer than moving the data does.
inline float factor_of(float denominator, float power) {
  return power == 0 ? 1 : exp2f(-power * __log2f(denominator));
}
