// Asynchronous copies from global to shared memory (cp.async). Before sm_80 they are ordinary loads and stores.
#pragma once

// The offset of an operand's element. If `exists` is false, the element is read as zero.
struct Source {
  i64 offset;
  bool exists;
};

template <int LINES, int LENGTH> inline Source matrix_element(u32 line, u32 position) {
  return {i64(line) * LENGTH + position, bool((line < LINES) & (position < LENGTH))};
}

template <int V, class T> inline Vector<T, V> load_or_zeros(const T* operand, Source source) {
  return source.exists ? load<V>(operand + source.offset) : Vector<T, V>{};
}

template <int V, bool THROUGH_L1 = false, class T> inline void cp_async(T* to, const T* operand, Source source) {
  constexpr int BYTES = V * sizeof(T);
#if __CUDA_ARCH__ >= 800
  const T* from = source.exists ? operand + source.offset : operand;
  const int size = source.exists ? BYTES : 0;
  if constexpr (BYTES == 16 && !THROUGH_L1)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(shared_address(to)), "l"(from), "r"(size));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :
                 : "r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(size));
#else
  *reinterpret_cast<Vector<T, V>*>(to) = load_or_zeros<V>(operand, source);
#endif
}

inline void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" : : : "memory");
#endif
}

template <int STILL_PENDING> inline void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" : : "n"(STILL_PENDING) : "memory");
#endif
}
