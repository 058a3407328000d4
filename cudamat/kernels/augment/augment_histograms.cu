// Writes the histograms of each part of the images whose adjustment needs them. The counts are integers, so the order
// of the atomic additions does not matter.
#include "augment/image_part.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void augment_histograms(const u8* __restrict__ rows, const int* order,
                                                                         const i64* step, int* parts, u64 key) {
  __shared__ int histograms[BINS];
  const ImagePart part(rows, order, *step, key);
  if (!part.adjustment.needs_histograms()) return;  // The whole block returns.
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) histograms[bin] = 0;
  __syncthreads();
#pragma unroll 4
  for (int pixel = part.first + threadIdx.x; pixel < part.end; pixel += THREADS)
    part.adjustment.count(part.in, pixel, [&](int bin) { atomicAdd(histograms + bin, 1); });
  __syncthreads();
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
    parts[(part.image * PARTS + blockIdx.y) * BINS + bin] = histograms[bin];
}
