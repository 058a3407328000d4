// Runs the kernels of deferred elementwise ops on the host. Their threads are independent, so they run one by one.
#include <algorithm>

#include "common/portable.h"

#define __global__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes)
#define __ffs __builtin_ffs

struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;

template <class T, int V> struct Vector {
  T values[V];
  T operator[](int i) const { return values[i]; }
};

template <int V> Vector<float, V> load(const float* from) {
  if (u64(from) % (4 * V)) abort();
  return *reinterpret_cast<const Vector<float, V>*>(from);
}

template <int V> void store(float* to, const float (&values)[V]) {
  if (u64(to) % (4 * V)) abort();
  std::copy_n(values, V, to);
}

constexpr unsigned MAX_SHARED_BYTES = 48 << 10;
extern "C" {
alignas(16) float shared[MAX_SHARED_BYTES / 4 + 1];
}

bool HAS_RARE;
#include "matrix/elementwise_batch.cu"
#include "matrix/elementwise_chain.cu"

// Stands in for cuLaunchKernel. `kernel` is a position in elementwise_batch.KERNELS.
extern "C" int launch(size_t kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                      unsigned shared_bytes, void*, void** arguments, void**) {
  if (shared_bytes > MAX_SHARED_BYTES) return 1;
  HAS_RARE = kernel == 2, blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    std::fill_n(shared, shared_bytes / 4 + 1, NAN);
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      if (kernel) elementwise_chain(*static_cast<Chain*>(*arguments));
      else elementwise_batch(*static_cast<Batch*>(*arguments));
    }
    if (!isnan(shared[shared_bytes / 4])) return 2;
  }
  return 0;
}

// Stands in for the functions that switch contexts.
extern "C" int succeed(void*) { return 0; }
