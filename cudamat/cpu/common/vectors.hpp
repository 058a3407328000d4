// Vectors of floats, for kernels that are written once and built for each instruction set.
#pragma once
#include <type_traits>

#include "common/portable.h"

#ifdef __GNUC__
#define INLINED inline __attribute__((always_inline))
#define FLATTENED __attribute__((flatten))
#define UNROLLED _Pragma("GCC unroll 32")
#else
#define INLINED inline
#define FLATTENED
#define UNROLLED
#endif

#if defined(__GNUC__) && defined(__x86_64__)
#define FOR_AVX2 __attribute__((target("avx2,fma")))
#define FOR_AVX512 __attribute__((target("avx512f,fma")))
#endif

// A Vector needs no alignment, but loses that property as a template argument. So templates take the LANES instead.
template <int LANES> struct Floats;
template <> struct Floats<1> {
  using Vector = float;
};
#ifdef __GNUC__
template <int LANES> struct Floats {
  typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
};
#endif

template <int LANES> INLINED typename Floats<LANES>::Vector* vector_at(float* values) {
  return reinterpret_cast<typename Floats<LANES>::Vector*>(values);
}
template <int LANES> INLINED const typename Floats<LANES>::Vector* vector_at(const float* values) {
  return reinterpret_cast<const typename Floats<LANES>::Vector*>(values);
}

// Calls body(channel) for vectors that cover [first, last), which has at least one. The last may overlap the one
// before.
template <int LANES, class Body> INLINED void for_each_vector(i64 first, i64 last, const Body& body) {
  for (i64 next = first; next < last; next += LANES) body(smaller(next, last - LANES));
}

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

template <int LANES> using Lanes = std::integral_constant<int, LANES>;

template <int LANES, class Body> FLATTENED void with_baseline(Body body) { body(Lanes<LANES>()); }
#ifdef FOR_AVX2
template <class Body> FOR_AVX2 FLATTENED void with_avx2(Body body) { body(Lanes<8>()); }
template <class Body> FOR_AVX512 FLATTENED void with_avx512(Body body) { body(Lanes<16>()); }
#endif

// Calls body(lanes), compiled for the widest vectors of at most `max_lanes` floats. `lanes` is a constant.
template <class Body> void with_vectors(Body body, i64 max_lanes = 16) {
  [[maybe_unused]] const i64 lanes = smaller<i64>(usable_lanes(), max_lanes);
#ifdef FOR_AVX2
  if (lanes >= 8) return lanes == 16 ? with_avx512(body) : with_avx2(body);
#endif
#ifdef __GNUC__
  if (lanes >= 4) return with_baseline<4>(body);
#endif
  with_baseline<1>(body);
}

// Calls body(), whose loops the compiler vectorizes for the widest vectors.
template <class Body> void vectorized(Body body) {
  const auto call = [=](auto) { body(); };
#ifdef FOR_AVX2
  if (const int lanes = usable_lanes(); lanes >= 8) return lanes == 16 ? with_avx512(call) : with_avx2(call);
#endif
  with_baseline<1>(call);
}
