// Writes the batch's stored images, each with its random adjustment. `parts` comes from augment_histograms.cu.
#include "augment/image_part.cuh"

extern "C" __global__ __launch_bounds__(THREADS) void augment_bytes(const u8* __restrict__ rows, const int* order,
                                                                    const i64* step, const int* parts,
                                                                    u8* __restrict__ out, u64 key) {
  __shared__ int histograms[BINS];
  __shared__ u8 tables[BINS];
  const ImagePart part(rows, order, *step, key);
  if (part.adjustment.needs_histograms())
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
      int count = 0;
      for (int number = 0; number < PARTS; ++number) count += parts[(part.image * PARTS + number) * BINS + bin];
      histograms[bin] = count;
    }
  __syncthreads();
  for (int color = 0; color < COLORS; ++color) part.adjustment.fill_table(histograms, color, tables);
  __syncthreads();
#pragma unroll 4
  for (int pixel = part.first + threadIdx.x; pixel < part.end; pixel += THREADS)
    part.adjustment.write(part.in, tables, pixel, out + part.image * IMAGE_BYTES);
}
