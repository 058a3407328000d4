// Copies a rows x columns block of a column-major matrix, a 32 x 32 tile per block of 256 threads.
// With TRANSPOSE, the tile turns in shared memory, so that reads and writes both run along columns.
extern "C" __global__ void copy_block(const float* from, i64 from_pitch, float* to, i64 to_pitch, i64 rows,
                                      i64 columns) {
  __shared__ float tile[32][33];
  const u32 down = ceil_div(rows, 32ll);
  const i64 top = i64(blockIdx.x % down) * 32, left = i64(blockIdx.x / down) * 32;
  const int lane = threadIdx.x % 32;
  for (int i = threadIdx.x / 32; i < 32; i += 8)
    if (top + lane < rows && left + i < columns)
      (TRANSPOSE ? tile[i][lane] : to[(left + i) * to_pitch + top + lane]) = from[(left + i) * from_pitch + top + lane];
  if constexpr (TRANSPOSE) {
    __syncthreads();
    for (int i = threadIdx.x / 32; i < 32; i += 8)
      if (top + i < rows && left + lane < columns) to[(top + i) * to_pitch + left + lane] = tile[lane][i];
  }
}
