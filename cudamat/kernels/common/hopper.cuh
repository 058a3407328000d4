// Hopper's instructions: mbarriers, clusters, the tensor memory accelerator (TMA), and warpgroup matmuls (wgmma).
#pragma once

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// TMA lays a box out as lines of 64 16-bit elements, swizzled in groups of eight lines.
constexpr int LINE = 64, LINE_BYTES = 128, BOX_BYTES = 64 * LINE_BYTES;

inline void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals));
}
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }
inline void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}
inline void mbarrier_arrive_expect_tx(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(bytes) : "memory");
}
// Arrives once this thread's earlier cp.async copies have completed.
inline void mbarrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(barrier) : "memory");
}
inline void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
}

// Named barriers among THREADS threads, numbered from 1. A thread that only arrives does not wait for the others.
template <int THREADS> inline void named_barrier_sync(int number) {
  asm volatile("bar.sync %0, %1;" : : "r"(number), "n"(THREADS) : "memory");
}
template <int THREADS> inline void named_barrier_arrive(int number) {
  asm volatile("bar.arrive %0, %1;" : : "r"(number), "n"(THREADS) : "memory");
}

// Changes a warpgroup's registers per thread. An increase waits until other warpgroups have released enough.
template <int FROM, int TO> inline void set_max_registers() {
  if constexpr (TO < FROM) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(TO));
  if constexpr (TO > FROM) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(TO));
}

// A cluster barrier: every thread calls both functions. After the wait, any block's mbarriers may be used.
inline void cluster_arrive() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" : : : "memory");
}
inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" : : : "memory"); }

// Stores into the shared memory of the cluster's block `rank`, and counts the bytes towards that block's `barrier`.
inline void store_to_cluster(u32 rank, u32 to, u32 barrier, const float (&values)[4]) {
  asm volatile(
      "{.reg .b32 to, barrier; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier];}"
      :
      : "r"(rank), "r"(to), "r"(barrier), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}
inline void mbarrier_wait_cluster(u32 barrier) {
  asm volatile(
      "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], 0; @!p bra AGAIN;}"
      :
      : "r"(barrier)
      : "memory");
}

// Both the address and the size must be multiples of 16 bytes.
inline void prefetch_to_l2(const void* first, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(__cvta_generic_to_global(first)), "r"(bytes));
}

inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" : : "l"(&map) : "memory");
}

// Starts a TMA load, which counts its bytes towards `barrier`. Elements outside the tensor arrive as zeros.
inline void tma_load(u32 to, const TensorMap& map, u32 barrier, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               :
               : "r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y)
               : "memory");
}
inline void tma_load(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
      :
      : "r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z)
      : "memory");
}
inline void tma_load(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
      :
      : "r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}
// Starts a TMA load of one object, whose address and size are multiples of 16 bytes.
template <class T> inline void tma_copy(T* to, const T* from, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "n"(int(sizeof(T))), "r"(barrier)
               : "memory");
}
// Starts a TMA load in im2col mode, with one line per window, from the window whose corner is at (x, y). Each line is
// the pixel at (dx, dy) within its window.
inline void tma_load_im2col(u32 to, const TensorMap& map, u32 barrier, int channel, int x, int y, int image, u16 dx,
                            u16 dy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
      :
      : "r"(to), "l"(&map), "r"(barrier), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(dx), "h"(dy)
      : "memory");
}

// Returns wgmma's descriptor of an operand in shared memory that consists of 8 x 8 matrices, each in 128 consecutive
// bytes. They are `across_bytes` apart along a row, and `group_bytes` apart from one group of eight rows to the next.
inline u64 unswizzled_descriptor(u32 address, int across_bytes, int group_bytes) {
  return (address & 0x3FFFF) >> 4 | u64(across_bytes / 16) << 16 | u64(group_bytes / 16) << 32;
}

// Returns the descriptor of an operand in swizzled lines. The boxes of a transposed operand are BOX_BYTES apart.
inline u64 operand_descriptor(u32 address, int group_bytes = 8 * LINE_BYTES) {
  return unswizzled_descriptor(address, BOX_BYTES, group_bytes) | 1ull << 62;
}

// Returns the descriptor of an operand in swizzled lines of half that length, whose boxes have 32 lines.
inline u64 half_line_descriptor(u32 address) {
  return unswizzled_descriptor(address, BOX_BYTES / 4, 4 * LINE_BYTES) | 2ull << 62;
}

// Moves the start of a descriptor's operand.
inline u64 advanced(u64 descriptor, int bytes) { return descriptor >> 32 << 32 | u32(descriptor) + bytes / 16; }

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }
template <int STILL_PENDING> inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(STILL_PENDING) : "memory");
}
// Keeps the compiler from reading the accumulators before the wait that completes them.
template <int N> inline void fence_accumulators(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// The instruction names every accumulator register, so each width has its own operand list.
#define SUMS_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_64 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_96 SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_128 SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_160 SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_192 SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_224 SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define SUMS_256 \
  SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FOUR(I) "+f"(sums[I]), "+f"(sums[I + 1]), "+f"(sums[I + 2]), "+f"(sums[I + 3])
#define SIXTEEN(I) FOUR(I), FOUR(I + 4), FOUR(I + 8), FOUR(I + 12)
#define OPERANDS_32 SIXTEEN(0)
#define OPERANDS_64 OPERANDS_32, SIXTEEN(16)
#define OPERANDS_96 OPERANDS_64, SIXTEEN(32)
#define OPERANDS_128 OPERANDS_96, SIXTEEN(48)
#define OPERANDS_160 OPERANDS_128, SIXTEEN(64)
#define OPERANDS_192 OPERANDS_160, SIXTEEN(80)
#define OPERANDS_224 OPERANDS_192, SIXTEEN(96)
#define OPERANDS_256 OPERANDS_224, SIXTEEN(112)
#define WGMMA(N, TYPE, DESCRIPTORS, FLAG, TRANSPOSES)                                                            \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " FLAG ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE \
               "." TYPE " {" SUMS_##N "}, " DESCRIPTORS ", p, 1, 1, " TRANSPOSES ";}"                            \
               : OPERANDS_##N                                                                                    \
               : "l"(a), "l"(b), "r"(accumulate))
#define WGMMA_OF_TYPE(N, TYPE, DESCRIPTORS, FLAG)                            \
  if constexpr (TRANSPOSE_A) WGMMA(N, TYPE, DESCRIPTORS, FLAG, "1, 1");      \
  else if constexpr (TRANSPOSE_B) WGMMA(N, TYPE, DESCRIPTORS, FLAG, "0, 1"); \
  else WGMMA(N, TYPE, DESCRIPTORS, FLAG, "0, 0");
#define WGMMA_OF_WIDTH(N, DESCRIPTORS, FLAG)      \
  if constexpr (WIDTH == N && is_same<T, bf16>) { \
    WGMMA_OF_TYPE(N, "bf16", DESCRIPTORS, FLAG)   \
  }                                               \
  if constexpr (WIDTH == N && is_same<T, f16>) {  \
    WGMMA_OF_TYPE(N, "f16", DESCRIPTORS, FLAG)    \
  }

// Starts sums (64 x WIDTH) = a (64 x 16) * b (16 x WIDTH), plus the old sums if `accumulate`.
template <class T, int WIDTH, bool TRANSPOSE_A, bool TRANSPOSE_B>
inline void wgmma(float (&sums)[WIDTH / 2], u64 a, u64 b, int accumulate) {
  static_assert(TRANSPOSE_B || !TRANSPOSE_A);
  static_assert(WIDTH % 32 == 0 && WIDTH <= 256 && WIDTH != 160 && WIDTH != 224);
  WGMMA_OF_WIDTH(32, "%16, %17", "%18")
  WGMMA_OF_WIDTH(64, "%32, %33", "%34")
  WGMMA_OF_WIDTH(96, "%48, %49", "%50")
  WGMMA_OF_WIDTH(128, "%64, %65", "%66")
  WGMMA_OF_WIDTH(192, "%96, %97", "%98")
  WGMMA_OF_WIDTH(256, "%128, %129", "%130")
}

#define WGMMA_OF_FRAGMENT(N, FRAGMENT, DESCRIPTOR, FLAG, TRANSPOSE)                                         \
  if constexpr (WIDTH == N)                                                                                 \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " FLAG ", 0; wgmma.mma_async.sync.aligned.m64n" #N            \
               "k16.f32.bf16.bf16 {" SUMS_##N "}, {" FRAGMENT "}, " DESCRIPTOR ", p, 1, 1, " TRANSPOSE ";}" \
               : OPERANDS_##N                                                                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulate), "n"(int(TRANSPOSE_B)))

// Does the same in bfloat16 with `a` in registers, where each warp holds 16 rows as `mma` does.
template <int WIDTH, bool TRANSPOSE_B>
inline void wgmma(float (&sums)[WIDTH / 2], const u32 (&a)[4], u64 b, int accumulate) {
  static_assert(WIDTH % 32 == 0 && WIDTH <= 128);
  WGMMA_OF_FRAGMENT(32, "%16, %17, %18, %19", "%20", "%21", "%22");
  WGMMA_OF_FRAGMENT(64, "%32, %33, %34, %35", "%36", "%37", "%38");
  WGMMA_OF_FRAGMENT(96, "%48, %49, %50, %51", "%52", "%53", "%54");
  WGMMA_OF_FRAGMENT(128, "%64, %65, %66, %67", "%68", "%69", "%70");
}
