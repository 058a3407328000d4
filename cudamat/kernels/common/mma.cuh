// A warp's tensor-core instructions, for operands of the type In. On sm_75 that must be f16.
#pragma once

// Loads four 8 x 8 matrices of 16-bit floats. Each lane gives the address of one line, eight lanes per matrix.
template <bool TRANSPOSED> inline void load_matrices(u32 line, u32 (&fragment)[4]) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(line));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(line));
}

// These two are for a depth of eight 16-bit floats. The first 16 lanes give the lines' addresses.
inline void load_matrices(u32 line, u32 (&fragment)[2]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(fragment[0]), "=r"(fragment[1])
               : "r"(line));
}

inline void mma(float* sums, const u32 (&a)[2], u32 b) {
#define HALF_MMA(TYPE)                                                                                                 \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (is_same<In, bf16>) HALF_MMA("bf16");
  if constexpr (is_same<In, f16>) HALF_MMA("f16");
}

inline void mma(float* sums, const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(SHAPE, TYPE)                                           \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE      \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"         \
      " {%0, %1, %2, %3};"                                         \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<In, float>) MMA("m16n8k8", "tf32");
  if constexpr (is_same<In, bf16>) MMA("m16n8k16", "bf16");
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<In, f16>) MMA("m16n8k16", "f16");
#else  // Its instruction takes half the depth, in the same registers.
  if constexpr (is_same<In, f16>) mma(sums, {a[0], a[1]}, b0), mma(sums, {a[2], a[3]}, b1);
#endif
}

// Accumulates a 16 x 16 tile. Register i of `a` holds half i % 2 of its rows, and half i / 2 of the depth. Register i
// of `b` holds half i / 2 of its columns, and half i % 2 of the depth: any other order costs two moves per mma.
inline void multiply_fragments(float* sums, const u32 (&a)[4], const u32 (&b)[4]) {
  mma(sums, a, b[0], b[1]);
  mma(sums + 4, a, b[2], b[3]);
}
