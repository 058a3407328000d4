// A cooperative group: one block on the GPU, and one thread on the CPU. Every member must call each reduction.
#pragma once
#include "common/portable.h"

#ifdef __CUDACC_RTC__
struct ThreadGroup {
  static constexpr int size = THREADS;
  const int rank = threadIdx.x;

  template <class T> T sum(T x) const {
    return block_reduce<THREADS>(x, [](T a, T b) { return a + b; });
  }
  template <class T> T max(T x) const {
    return block_reduce<THREADS>(x, [](T a, T b) { return larger(a, b); });
  }
  template <class T> T min(T x) const {
    return block_reduce<THREADS>(x, [](T a, T b) { return smaller(a, b); });
  }
};
#else
struct ThreadGroup {
  static constexpr int size = 1, rank = 0;

  template <class T> static T sum(T value) { return value; }
  template <class T> static T max(T value) { return value; }
  template <class T> static T min(T value) { return value; }
};
#endif
