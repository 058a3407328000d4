// Passes elements of the type In between co-resident blocks, without a flag or a fence. Until its element arrives, a
// location holds all ones, which is a NaN that no arithmetic produces. Each location is written once.
#pragma once

inline void publish_element(In* to, float value) {
  if constexpr (sizeof(In) == 4) {
    const u32 bits = smaller(__float_as_uint(value), 0xFFFFFFFEu);
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" : : "l"(to), "r"(bits) : "memory");
  } else {
    const u16 bits = smaller<u16>(u16(narrow_pair<In>(value, 0)), 0xFFFE);
    asm volatile("st.relaxed.gpu.global.u16 [%0], %1;" : : "l"(to), "h"(bits) : "memory");
  }
}

template <int V> inline Vector<In, V> load_relaxed(const In* from) {
  Vector<In, V> seen;
  u32* word = seen.word;
  if constexpr (sizeof(seen) == 16)
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "l"(from));
  else asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(word[0]), "=r"(word[1]) : "l"(from));
  return seen;
}

template <int V> inline bool is_missing(const Vector<In, V>& seen) {
  u32 found = 0;
#pragma unroll
  for (u32 word : seen.word) found |= sizeof(In) == 4 ? word == 0xFFFFFFFF : (~word - 0x00010001) & word & 0x80008000;
  return found;
}

// Marks the first CHANNELS of each row as missing, and zeroes the row's padding. The whole grid must call it.
template <i64 ROWS, int CHANNELS, int PITCH, int V> inline void mark_missing(In* rows) {
  constexpr int PER_WORD = 4 / sizeof(In);
  for (i64 item = blockIdx.x * blockDim.x + threadIdx.x; item < ROWS * PITCH / V; item += gridDim.x * blockDim.x) {
    const int left = CHANNELS == PITCH ? V : CHANNELS - int(item % (PITCH / V)) * V;
    Vector<In, V> marks;
#pragma unroll
    for (int i = 0; i < V / PER_WORD; ++i)
      marks.word[i] = left >= (i + 1) * PER_WORD ? 0xFFFFFFFF : left > i * PER_WORD ? 0xFFFF : 0;
    reinterpret_cast<Vector<In, V>*>(rows)[item] = marks;
  }
}

// Waits for every block of the grid. `arrivals` is never reset: it grows by the grid size with each launch.
inline void grid_barrier(u64* arrivals) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    const u64 everyone = (atomicAdd(arrivals, 1ull) / gridDim.x + 1) * gridDim.x;
    while (*static_cast<volatile u64*>(arrivals) < everyone) {
    }
    __threadfence();
  }
  __syncthreads();
}
