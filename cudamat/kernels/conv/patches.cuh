// With PATCHES, each strip of 64 rows is an 8 x 8 patch of the grid. TMA loads the pixels under a patch's windows once,
// and wgmma reads each tap in place, by a descriptor that starts there. ops/conv_patches.py mirrors the sizes.
//
// A wide patch has a swizzled line for each pixel, and a stride of 1 along x. The swizzle is a function of the address,
// so a descriptor may start at any line. A narrow patch has four channels and a stride of 2. Its windows are then 16
// bytes apart, as are the rows of an operand that is not swizzled.
#pragma once
#include "common/hopper.cuh"
#include "conv/implicit_gemm.cuh"

constexpr bool PATCHES = PATCHED_WIDTH > 0;

struct Patch {
  static constexpr bool IS_NARROW = PATCHES && C == 4;
  // A narrow window starts SHIFT pixels early, as TMA needs an even pixel, and is padded to SPAN pixels.
  static constexpr int SHIFT = ORIGIN_X & 1, SPAN = ceil_div(SHIFT + S, 4) * 4;
  static constexpr int ROW_BYTES = IS_NARROW ? (14 + SPAN) * 8 : (8 + (S - 1) * DILATION_X) * LINE_BYTES;
  static constexpr int BYTES = (7 * STRIDE_Y + (R - 1) * DILATION_Y + 1) * ROW_BYTES;
  static constexpr int PITCH = ceil_div(BYTES, 1024) * 1024;
  // A wgmma takes a slice of 16 elements. A run is a row of a narrow window, or a tap of a wide one.
  static constexpr int RUN_SLICES = IS_NARROW ? SPAN / 4 : ceil_div(smaller(C, LINE), 16);
  static constexpr int SLICES = (IS_NARROW ? R : TAPS) * RUN_SLICES;

  static void load(u32 to, const TensorMap& image, u32 barrier, u32 first_row, int channel) {
    const Corner corner = window_corner(raster_row(first_row));
    if constexpr (IS_NARROW) tma_load(to, image, barrier, C * (corner.x - SHIFT), corner.y, corner.image);
    else tma_load(to, image, barrier, channel, corner.x, corner.y, corner.image);
  }

  static u64 descriptor(u32 patch) {
    constexpr int GROUP_BYTES = STRIDE_Y * ROW_BYTES;
    return IS_NARROW ? unswizzled_descriptor(patch, 16, GROUP_BYTES) : operand_descriptor(patch, GROUP_BYTES);
  }

  // Returns the byte offset of a slice of the first window.
  static int offset(int slice) {
    const int run = slice / RUN_SLICES, row = IS_NARROW ? run : run / S, column = IS_NARROW ? 0 : run % S;
    return row * DILATION_Y * ROW_BYTES + column * DILATION_X * LINE_BYTES + slice % RUN_SLICES * 32;
  }

  // These locate a slice in the filters: its block of LINE elements, from the step's first on, and its depth there.
  static int filter_block(int slice) { return IS_NARROW ? slice / 4 : slice / RUN_SLICES * ceil_div(C, LINE); }
  static int filter_depth(int slice) { return 16 * (slice % (IS_NARROW ? 4 : RUN_SLICES)); }

  // Lays out BN narrow filters from `first` on, as TMA would if their rows were padded. The whole block calls it.
  static void fill_filters(u32 to, const In* filters, int first) {
    constexpr int PIXELS = R * SPAN;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < BN * PIXELS; i += blockDim.x) {
      const u32 line = i / PIXELS, pixel = i % PIXELS, x = pixel % SPAN - SHIFT;
      const u32 address = to + (pixel / 16 * BN + line) * LINE_BYTES + (pixel % 16 * 8 ^ line % 8 * 16);
      *static_cast<Vector<In, 4>*>(__cvta_shared_to_generic(address)) = load_or_zeros<4>(
          filters, matrix_element<FILTERS, TAPS * C>(first + line, x < S ? (pixel / SPAN * S + x) * C : TAPS * C));
    }
    fence_proxy_async();
    __syncthreads();
  }
};
