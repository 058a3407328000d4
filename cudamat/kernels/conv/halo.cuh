// Convolution of images with few channels, in 16-bit floats only. A band is BAND whole rows of the output grid. Its
// input pixels are copied to shared memory once, with the halo that its windows need, and the tensor cores then read
// every window in place.
//
// A window is read in units of eight elements. The halo has a slot for each pixel. With four channels, it has a slot
// for each pixel at which a unit can start, and that slot also holds the next pixel. ops/conv_halo.py mirrors these
// sizes.
#pragma once
#include "common/mma.cuh"
#include "conv/implicit_gemm.cuh"

constexpr bool HAS_FOUR_CHANNELS = C == 4;
constexpr int PIXELS_PER_SLOT = HAS_FOUR_CHANNELS && STRIDE_X % 2 == 0 ? 2 : 1;
// A slot's size in elements. An odd number of units avoids bank conflicts.
constexpr int SLOT = HAS_FOUR_CHANNELS ? 8 : (C / 8 | 1) * 8;
constexpr int ROW_UNITS = ceil_div(S * C, 8), UNITS = R * ROW_UNITS, STEPS = ceil_div(UNITS, 2);
constexpr int HALO_HEIGHT = (BAND - 1) * STRIDE_Y + (R - 1) * DILATION_Y + 1;
constexpr int HALO_WIDTH =
    ((Q - 1) * STRIDE_X + (HAS_FOUR_CHANNELS ? 2 * (ROW_UNITS - 1) : (S - 1) * DILATION_X)) / PIXELS_PER_SLOT + 1;
constexpr int BANDS_PER_IMAGE = ceil_div(P, BAND), BANDS = IMAGES * BANDS_PER_IMAGE, BAND_POINTS = BAND * Q;
constexpr bool THROUGH_L1 = true;  // Copies into padded lines are faster through L1.
static_assert(sizeof(In) == 2 && (!HAS_FOUR_CHANNELS || DILATION_X == 1));

struct Band {
  int image, top, first_point, points;

  explicit Band(u32 number)
      : image(number / BANDS_PER_IMAGE),
        top(number % BANDS_PER_IMAGE * BAND),
        first_point((image * P + top) * Q),
        points(P % BAND ? smaller(BAND, P - top) * Q : BAND_POINTS) {}
};

struct Halo {
  alignas(16) In slots[HALO_HEIGHT * HALO_WIDTH][SLOT];

  void fill(const In* image, const Band& band) {
    constexpr int V = HAS_FOUR_CHANNELS ? 4 : 8, PIECES = HAS_FOUR_CHANNELS ? 2 : C / 8;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < HALO_HEIGHT * HALO_WIDTH * PIECES; i += THREADS) {
      const u32 slot = i / PIECES, piece = i % PIECES, y = band.top * STRIDE_Y + ORIGIN_Y + slot / HALO_WIDTH;
      const u32 x = ORIGIN_X + int(slot % HALO_WIDTH) * PIXELS_PER_SLOT + (HAS_FOUR_CHANNELS ? piece : 0);
      const i64 offset = i64((band.image * H + y) * W + x) * C + (HAS_FOUR_CHANNELS ? 0 : piece * V);
      cp_async<V, THROUGH_L1>(&slots[slot][piece * V], image, {offset, bool((y < H) & (x < W))});
    }
  }
};

// A unit's byte offset in a halo is the sum of these two. Each clamps its index to the last point or unit.
inline u32 point_offset(u32 point) {
  point = smaller<u32>(point, BAND_POINTS - 1);
  return (point / Q * STRIDE_Y * HALO_WIDTH + point % Q * (STRIDE_X / PIXELS_PER_SLOT)) * SLOT * 2;
}
inline u32 unit_offset(u32 unit) {
  unit = smaller<u32>(unit, UNITS - 1);
  const u32 element = unit % ROW_UNITS * 8, slot = element / C * DILATION_X / PIXELS_PER_SLOT;
  return ((unit / ROW_UNITS * DILATION_Y * HALO_WIDTH + slot) * SLOT + element % C) * 2;
}

// Returns the index in a filter of an element of the units, or TAPS * C if the element is padding.
inline u32 filter_index(u32 element) {
  const u32 row = element / (8 * ROW_UNITS), within = element % (8 * ROW_UNITS);
  return row < R && within < S * C ? row * S * C + within : TAPS * C;
}

// Calls `fill(stage, band)` and later `use(stage, band)` for this block's bands, filling one stage while the other is
// in use. `prologue()` runs while the first stage loads. On return, all threads have finished with both stages.
template <class Fill, class Prologue, class Use> inline void for_each_band(Fill fill, Prologue prologue, Use use) {
  fill(0, Band(blockIdx.x));
  prologue();
  cp_async_commit();
#pragma unroll 1
  for (int number = blockIdx.x, stage = 0; number < BANDS; number += gridDim.x, stage ^= STAGES - 1) {
    cp_async_wait<0>();
    __syncthreads();  // This stage is visible to all threads, and all have finished with the other.
    if (STAGES > 1 && number + gridDim.x < BANDS) fill(stage ^ 1, Band(number + gridDim.x));
    cp_async_commit();
    use(stage, Band(number));
  }
  __syncthreads();
}
