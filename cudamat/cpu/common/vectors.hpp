// Vectors of floats, for kernels that are written once and built for each instruction set.
#pragma once
#include "common/portable.h"

#ifdef __GNUC__
#define INLINED inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define INLINED inline
#define UNROLLED
#endif

#if defined(__GNUC__) && defined(__x86_64__)
#define FOR_AVX2 __attribute__((target("avx2,fma")))
#define FOR_AVX512 __attribute__((target("avx512f,fma")))
#endif

template <int LANES> struct Floats;
template <> struct Floats<1> {
  using Vector = float;
};
#ifdef __GNUC__
template <int LANES> struct Floats {
  typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
};
#endif

// Returns the number of floats in the processor's widest vector.
inline int lanes_of_processor() {
#ifdef FOR_AVX2
  if (__builtin_cpu_supports("avx512f")) return 16;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}

inline int lane_limit = 16;  // Tests lower this to reach the kernels of other processors.

inline int usable_lanes() { return smaller(lanes_of_processor(), lane_limit); }
