// The threading, instruction-set dispatch and BLAS access that all CPU loops use.
#pragma once
#include <atomic>
#include <cstdint>
#include <new>
#include <vector>

#include "common/portable.h"
#include "common/thread_team.hpp"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#if defined(__GNUC__) && !defined(__clang__) && defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_INSTRUCTION_SET __attribute__((target_clones("avx2", "default"), flatten))
#else
#define FOR_EACH_INSTRUCTION_SET
#endif

using Sgemm = void (*)(const char*, const char*, int*, int*, int*, float*, const float*, int*, const float*, int*,
                       float*, float*, int*);

// loops.pyx sets these. The BLAS runs single-threaded inside our threads, since two pools would spin against each
// other.
inline int thread_count = 1;
inline Sgemm sgemm = nullptr;

constexpr i64 WORK_PER_THREAD = 1 << 15;  // in simple operations; less work does not justify waking a thread

// Returns false if an allocation fails, because GCC cannot pass an exception out of a cloned function.
template <class Body> FOR_EACH_INSTRUCTION_SET bool run_range(const Body& body, i64 first, i64 last) {
  try {
    body(first, last);
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

// Calls body(first, last) on equal ranges of [0, count), where an item takes about `cost` operations.
template <class Body> void parallel_for(i64 count, i64 cost, const Body& body) {
  const double worthwhile = double(count) * cost / WORK_PER_THREAD;
  const int splits = int(larger(1.0, smaller(worthwhile, double(smaller<i64>(thread_count, count)))));
  std::atomic<bool> succeeded = true;
  const auto run_split = [&](int split) {
    if (!run_range(body, count * split / splits, count * (split + 1) / splits)) succeeded = false;
  };
  if (splits == 1) {
    run_split(0);
  } else if (!ThreadTeam::try_to_share(splits, run_split)) {
#pragma omp parallel for num_threads(thread_count) schedule(static, 1)
    for (int split = 0; split < splits; ++split) run_split(split);
  }
  if (!succeeded) throw std::bad_alloc();
}

// Calls body(task) for each task in [0, count). A thread that has finished its own range steals from the others.
template <class Body> void parallel_tasks(i64 count, i64 cost, const Body& body) {
  struct alignas(64) Split {
    std::atomic<i64> taken{0};
  };
  const i64 splits = smaller<i64>(count, thread_count);
  std::vector<Split> progress(splits);
  parallel_for(splits, count / splits * cost, [&](i64 own, i64) {
    for (i64 i = 0; i < splits; ++i) {
      const i64 split = (own + i) % splits, first = count * split / splits, size = count * (split + 1) / splits - first;
      std::atomic<i64>& taken = progress[split].taken;
      for (i64 task; taken < size && (task = taken++) < size;) body(first + task);
    }
  });
}

// Flushes denormals to zero on this thread during its lifetime. On x86, their arithmetic is a hundred times slower.
struct FlushDenormals {
#ifdef __SSE2__
  static constexpr u32 FLUSH_RESULTS = 0x8000, FLUSH_OPERANDS = 0x40;
  const u32 before = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(before | FLUSH_RESULTS | FLUSH_OPERANDS); }
  ~FlushDenormals() { _mm_setcsr(before); }
#endif
};

// Returns `size` floats of thread-local memory, aligned to a cache line and valid until the thread's next call with the
// same `Owner`.
template <class Owner = void> float* scratch(i64 size) {
  constexpr i64 LINE = 16;
  static thread_local std::vector<float> room;
  if (i64(room.size()) < size + LINE) room = std::vector<float>(size + LINE);
  return room.data() + -(reinterpret_cast<std::uintptr_t>(room.data()) / sizeof(float)) % LINE;
}

// A row-major matrix whose rows are `pitch` apart, or its transpose.
struct MatrixView {
  const float* data;
  i64 pitch;
  bool transposed = false;

  MatrixView from(i64 row, i64 column) const {
    return {data + (transposed ? column * pitch + row : row * pitch + column), pitch, transposed};
  }
};

// Computes c (rows x columns, row-major) = alpha * a * b + beta * c, on the calling thread.
inline void matmul(MatrixView a, MatrixView b, float* c, int c_pitch, int rows, int columns, int depth, float alpha = 1,
                   float beta = 0) {
  int a_pitch = larger<i64>(a.pitch, 1), b_pitch = larger<i64>(b.pitch, 1);
  sgemm(b.transposed ? "T" : "N", a.transposed ? "T" : "N", &columns, &rows, &depth, &alpha, b.data, &b_pitch, a.data,
        &a_pitch, &beta, c, &c_pitch);
}

// Calls body(row, rows, column, columns) for tiles of a matmul: enough for all threads, and at most `max_rows` high.
template <class Body> void for_each_tile(i64 rows, i64 columns, i64 depth, i64 max_rows, const Body& body) {
  if (!rows || !columns) return;
  i64 down = ceil_div(rows, max_rows), across = 1;
  const bool is_large = double(rows) * columns * depth > 32 * WORK_PER_THREAD;
  while (is_large && down * across < 4 * thread_count && down * across % thread_count && down * across < rows * columns)
    ++(rows / down >= columns / across && down < rows ? down : across);
  down = smaller(down, rows), across = smaller(across, columns);
  parallel_for(down * across, rows / down * (columns / across) * (depth / 16 + 1), [&](i64 first, i64 last) {
    for (i64 tile = first; tile < last; ++tile) {
      const i64 i = tile / across, j = tile % across, row = rows * i / down, column = columns * j / across;
      body(row, rows * (i + 1) / down - row, column, columns * (j + 1) / across - column);
    }
  });
}
