// Transposes between Toronto ConvNet's layout, [CHANNELS][H][W][SAMPLES], and NHWC, [SAMPLES][P][Q][PITCH]. A pixel of
// the NHWC image holds a FOLD_Y x FOLD_X block of pixels (space-to-depth), and the first block starts at (TOP, LEFT).
// The result is alpha * in + beta * out, and out is not read if beta is 0. NHWC elements with no source become zeros.
constexpr int SIDE = 64, LINES_AT_ONCE = 4, VALUES = P * Q * PITCH;

// Returns where an element of an NHWC image starts in the other layout, in samples, or -1 if it is not there.
inline int toronto_index(u32 value) {
  const u32 pixel = value / PITCH, folded = value % PITCH / CHANNELS, channel = value % PITCH % CHANNELS;
  const u32 y = pixel / Q * FOLD_Y + folded / FOLD_X + TOP, x = pixel % Q * FOLD_X + folded % FOLD_X + LEFT;
  return value < VALUES && folded < FOLD_Y * FOLD_X && y < H && x < W ? (channel * H + y) * W + x : -1;
}

extern "C" __global__ void swap_samples(const float* in, float* out, const Vector<float, 2> factors) {
  __shared__ float tile[SIDE][SIDE + 1];
  __shared__ int indices[SIDE];
  constexpr int ACROSS = ceil_div(SAMPLES, SIDE);
  const u32 first_sample = blockIdx.x % ACROSS * SIDE, first_value = blockIdx.x / ACROSS * SIDE;
  const u32 lane = threadIdx.x % SIDE, first_line = threadIdx.x / SIDE;
  if (threadIdx.x < SIDE) indices[lane] = toronto_index(first_value + lane);
  __syncthreads();
  // Locates this thread's element of a line of the tile, as that line lies in memory. Returns -1 if there is none.
  const auto offset = [&](bool is_nhwc, u32 line) -> i64 {
    if (is_nhwc) {
      const u32 sample = first_sample + line, value = first_value + lane;
      return sample < SAMPLES && value < VALUES ? i64(sample) * VALUES + value : -1;
    }
    return first_sample + lane < SAMPLES && indices[line] >= 0 ? i64(indices[line]) * SAMPLES + first_sample + lane
                                                               : -1;
  };
  float values[SIDE / LINES_AT_ONCE];
#pragma unroll
  for (int i = 0; i < SIDE / LINES_AT_ONCE; ++i) {
    const i64 at = offset(!TO_NHWC, first_line + i * LINES_AT_ONCE);
    values[i] = at < 0 ? 0 : in[at];
  }
#pragma unroll
  for (int i = 0; i < SIDE / LINES_AT_ONCE; ++i) tile[first_line + i * LINES_AT_ONCE][lane] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SIDE / LINES_AT_ONCE; ++i) {
    const i64 at = offset(TO_NHWC, first_line + i * LINES_AT_ONCE);
    values[i] = factors[0] * tile[lane][first_line + i * LINES_AT_ONCE];
    if (factors[1] != 0 && at >= 0) values[i] += factors[1] * out[at];
  }
#pragma unroll
  for (int i = 0; i < SIDE / LINES_AT_ONCE; ++i)
    if (const i64 at = offset(TO_NHWC, first_line + i * LINES_AT_ONCE); at >= 0) out[at] = values[i];
}
