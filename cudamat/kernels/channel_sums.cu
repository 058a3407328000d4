// A row of `parts` per blockIdx.x: each channel's sums, over a share of the PIXELS, of a and a * d, where d is x less
// its first pixel, which keeps a large mean from cancelling. `a` is dy if there is one, and else d.
// A block is ACROSS threads of V channels each, by DOWN. Constants: those, In, Gradient, PITCH, HAS_DY.

extern "C" __global__ __launch_bounds__(ACROSS* DOWN) void channel_sums(const In* x, const Gradient* dy, float* parts) {
  await_earlier_kernels();
  constexpr int IN_FLIGHT = 4;
  const int across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS, channel = (blockIdx.y * ACROSS + across) * V;
  float sums[2 * V] = {};
  if (channel < PITCH) {
    const auto pivot = load<V>(x + channel);
    for (u32 first = blockIdx.x * DOWN * IN_FLIGHT + down; first < PIXELS; first += gridDim.x * DOWN * IN_FLIGHT) {
      Vector<In, V> values[IN_FLIGHT];
      Vector<Gradient, V> gradients[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const u32 pixel = first + i * DOWN;
        values[i] = pivot, gradients[i] = {};
        if (pixel < PIXELS) values[i] = load<V>(x + i64(pixel) * PITCH + channel);
        if (HAS_DY && pixel < PIXELS) gradients[i] = load<V>(dy + i64(pixel) * PITCH + channel);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
#pragma unroll
        for (int j = 0; j < V; ++j) {
          const float d = values[i][j] - pivot[j], a = HAS_DY ? gradients[i][j] : d;
          sums[2 * j] += a, sums[2 * j + 1] += a * d;
        }
    }
  }
  // Each thread then adds up one of the sums, over the DOWN threads that have it.
  constexpr int SUMS = ACROSS * 2 * V;
  __shared__ __align__(16) float shared[DOWN][SUMS];
  store(&shared[down][across * 2 * V], sums);
  __syncthreads();
  for (int i = threadIdx.x; i < SUMS; i += ACROSS * DOWN) {
    float total = 0;
#pragma unroll 16
    for (int row = 0; row < DOWN; ++row) total += shared[row][i];
    if (blockIdx.y * SUMS + i < 2 * PITCH) parts[i64(blockIdx.x) * 2 * PITCH + blockIdx.y * SUMS + i] = total;
  }
}
