// Element types, vector access and reductions. Every kernel starts with this file, followed by its constants.
#pragma once
#include "common/portable.h"

struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <bool FIRST, class A, class B> struct Choice {
  using Type = A;
};
template <class A, class B> struct Choice<false, A, B> {
  using Type = B;
};

// Division by a constant is cheaper in 32 bits, so thread indices have 64 bits only where they need them.
template <i64 LIMIT> using Count = typename Choice<(LIMIT < (1ll << 31)), u32, u64>::Type;
template <i64 LIMIT> inline Count<LIMIT> thread_number() { return Count<LIMIT>(blockIdx.x) * blockDim.x + threadIdx.x; }

inline float widen(float x) { return x; }
inline float widen(u8 x) { return x; }
inline float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
inline float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Converts a float to T, rounding to nearest even.
template <class T> inline T narrow(float x);
template <> inline float narrow(float x) { return x; }
template <> inline f16 narrow(float x) {
  f16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}
template <> inline bf16 narrow(float x) {
  const u32 bits = __float_as_uint(x);
  return {u16(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}

template <class T> inline u32 narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (is_same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return narrow<T>(low).bits | u32(narrow<T>(high).bits) << 16;
#endif
}

// V floats or 16-bit floats in their memory layout, aligned so that the widest instructions can move them.
template <class T, int V> struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Vector {
  u32 word[sizeof(T) * V / 4];

  float operator[](int i) const {
    if constexpr (sizeof(T) == 4) return __uint_as_float(word[i]);
    else if constexpr (is_same<T, bf16>) return __uint_as_float(i % 2 ? word[i / 2] & 0xFFFF0000 : word[i / 2] << 16);
    else return widen(T{u16(word[i / 2] >> i % 2 * 16)});
  }
};

template <int V, class T> inline Vector<T, V> load(const T* from) {
  return *reinterpret_cast<const Vector<T, V>*>(from);
}

template <class T, int V> inline Vector<T, V> pack(const float (&values)[V]) {
  Vector<T, V> packed;
#pragma unroll
  for (int i = 0; i < int(sizeof(packed) / 4); ++i) {
    if constexpr (sizeof(T) == 4) packed.word[i] = __float_as_uint(values[i]);
    else packed.word[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
  }
  return packed;
}

template <int V, class T> inline void store(T* to, const float (&values)[V]) {
  *reinterpret_cast<Vector<T, V>*>(to) = pack<T>(values);
}

// Stores a vector if the `condition` holds. The store is predicated: with a branch, the compiler would move the work
// that made the vector into it, and could no longer interleave that work for several vectors.
template <class T, int V> inline void store_if(bool condition, T* to, const Vector<T, V>& vector) {
  constexpr int WORDS = sizeof(vector) / 4;
  const u32* word = vector.word;
#pragma unroll
  for (int i = 0; i + 4 <= WORDS; i += 4)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}"
                 :
                 : "r"(int(condition)), "l"(__cvta_generic_to_global(to) + 4 * i), "r"(word[i]), "r"(word[i + 1]),
                   "r"(word[i + 2]), "r"(word[i + 3]));
  if constexpr (WORDS == 2)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3};}"
                 :
                 : "r"(int(condition)), "l"(__cvta_generic_to_global(to)), "r"(word[0]), "r"(word[1]));
}

// Programmatic dependent launch: a kernel that calls this before it touches global memory may start before the previous
// kernel's writes are visible. Its pointers must not be __restrict__, or the compiler may move their loads above the
// wait.
inline void grid_dependency_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// Lets a dependent kernel start now, instead of at this kernel's end. In a training step, that is slower.
inline void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

constexpr u32 ALL_LANES = 0xFFFFFFFF;

// Exchanges halves with the lane `distance` away. The lower lane gets both `first`s, and the upper lane both `second`s.
template <int N> inline void interleave(const float* first, const float* second, int distance, float* joined) {
  const bool upper = threadIdx.x & distance;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float received = __shfl_xor_sync(ALL_LANES, upper ? first[i] : second[i], distance);
    joined[i] = upper ? received : first[i], joined[N + i] = upper ? second[i] : received;
  }
}

template <class T, class Combine> inline T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// Reduces `value` over the block. Every thread must call it, and every thread gets the result.
template <int BLOCK, class T, class Combine> inline T block_reduce(T value, Combine combine) {
  value = warp_reduce(value, combine);
  if constexpr (BLOCK > 32) {
    __shared__ T of_warp[BLOCK / 32];
    __syncthreads();  // An earlier call may still be reading.
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < BLOCK / 32; ++warp) value = combine(value, of_warp[warp]);
  }
  return value;
}
