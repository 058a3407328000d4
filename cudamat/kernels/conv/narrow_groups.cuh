// Direct convolution for groups that are too narrow for a GEMM, such as depthwise ones. The windows and their constants
// are those of implicit_gemm.cuh.
//
// Each of GROUPS groups maps IN_GROUP input channels to OUT_GROUP output channels. Filters are packed as [tap][channel
// within its group][COLUMNS outputs], so that the weights of a thread's V outputs are one vector. A thread takes RUN
// channels of its groups at a time, for a vertical strip of STRIP points.
#pragma once
#include "conv/output_position.cuh"

constexpr int VECTORS = COLUMNS / V, STRIPS_DOWN = ceil_div(P, STRIP), STRIPS = IMAGES * STRIPS_DOWN * Q;
static_assert(RUN == 1 || (RUN == 4 && IN_GROUP % RUN == 0 && OUT_GROUP % V == 0));

// A vertical strip of the output grid, given by its top point.
struct Strip {
  int image, y, x;

  explicit Strip(u32 number) : image(number / (STRIPS_DOWN * Q)), y(number / Q % STRIPS_DOWN * STRIP), x(number % Q) {}
  bool has(int i) const { return P % STRIP == 0 || y + i < P; }
  u32 point(int i) const { return (image * P + y + i) * Q + x; }
};

template <int N> inline Vector<In, N> load_or_zero(const In* from, bool exists) {
  Vector<In, N> loaded = {};
  if (exists) loaded = load<N>(from);
  return loaded;
}

// The inputs at one pixel for the V outputs from `column`: RUN channels of each output's group, starting at `first`.
struct Inputs {
  float at[RUN][V];

  void read(const In* pixel, bool exists, u32 column, int first) {
    const auto start = [&](u32 result) { return smaller<u32>(result / OUT_GROUP, GROUPS - 1) * IN_GROUP + first; };
    if constexpr (IN_GROUP == 1 && OUT_GROUP == 1) {
      const auto loaded = load_or_zero<V>(pixel + column, exists);
#pragma unroll
      for (int v = 0; v < V; ++v) at[0][v] = loaded[v];
    } else if constexpr (RUN == 4) {
      const auto loaded = load_or_zero<4>(pixel + start(column), exists);
#pragma unroll
      for (int i = 0; i < RUN * V; ++i) at[i / V][i % V] = loaded[i / V];
    } else {
#pragma unroll
      for (int v = 0; v < V; ++v) at[0][v] = exists ? widen(pixel[start(column + v)]) : 0;
    }
  }
};

// Calls `use(r, inputs)` for each tap r down column s of the window, with the inputs of every point of the strip.
template <class Use>
inline void for_each_tap_in_column(const In* image, const Strip& strip, int s, u32 column, int first, Use use) {
  const int top = strip.y * STRIDE_Y + ORIGIN_Y, x = strip.x * STRIDE_X + ORIGIN_X + s * DILATION_X;
  const In* corner = image + ((i64(strip.image) * H + top) * W + x) * C;
  Inputs inputs[STRIP];
#pragma unroll
  for (int r = 0; r < R; ++r) {
#pragma unroll
    for (int i = 0; i < STRIP; ++i) {
      const int down = i * STRIDE_Y + r * DILATION_Y;
      if (STRIDE_Y == DILATION_Y && r > 0 && i + 1 < STRIP) inputs[i] = inputs[i + 1];
      else inputs[i].read(corner + i64(down) * W * C, (u32(top + down) < H) & (u32(x) < W), column, first);
    }
    use(r, inputs);
  }
}
