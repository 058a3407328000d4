// Grouped convolution on tensor cores, in 16-bit floats, for groups of GROUP channels and as many filters. GROUP is a
// divisor or a multiple of 8, so depthwise convolution is included: its filters make diagonal 8 x 8 matrices.
//
// A block takes SLAB channels (blockIdx.x), and every gridDim.y-th tile of TILE_IMAGES x TILE_HEIGHT x TILE_WIDTH
// output pixels. It copies a tile's input to shared memory, with the halo that the windows need. A warp has eight
// output channels and one of STRIPS strips of 16 columns, which it walks down, so that each fragment of the input
// serves all the taps of a window's column. ops/conv_group_tiles.py mirrors the sizes here.
#pragma once
#include "common/activation.h"
#include "common/approximate_math.cuh"
#include "common/async_copy.cuh"
#include "common/mma.cuh"
#include "norm/coefficients.h"

// Describes the rows or the columns. Tap t of output o reads the input (o * STRIDE + t * DILATION + ORIGIN) / SPREAD,
// if that is a whole number. An input gradient has the convolution's stride as its SPREAD, and a STRIDE of 1.
template <int TILE, int TAPS, int STRIDE, int SPREAD, int DILATION, int ORIGIN> struct Axis {
  static constexpr int SHIFT = (ORIGIN % SPREAD + SPREAD) % SPREAD;
  static constexpr int position(int output, int tap) { return output * STRIDE + tap * DILATION + SHIFT; }
  static constexpr int HALO = ((TILE - 1) * STRIDE + (TAPS - 1) * DILATION + SHIFT) / SPREAD + 1;
  static int first_input(int output) { return output / SPREAD * STRIDE + (ORIGIN - SHIFT) / SPREAD; }
  static_assert(TILE % SPREAD == 0 && (STRIDE == 1 || SPREAD == 1));
};
using Rows = Axis<TILE_HEIGHT, R, STRIDE_Y, SPREAD_Y, DILATION_Y, ORIGIN_Y>;
using Columns = Axis<TILE_WIDTH, S, STRIDE_X, SPREAD_X, DILATION_X, ORIGIN_X>;

// A unit is eight channels. A warp reads the UNITS units of its group.
constexpr int UNITS = ceil_div(GROUP, 8), PIECES = SLAB / 8, THREADS = 32 * PIECES * STRIPS, DOWN = 32 * STRIPS;
constexpr int SLOT = (PIECES | 1) * 8;  // An odd number of units for each pixel avoids bank conflicts.
constexpr int STRIP_WIDTH = TILE_WIDTH / SPREAD_X, STRIP_COLUMNS = TILE_IMAGES * STRIP_WIDTH;
constexpr int TILES_ACROSS = ceil_div(Q, TILE_WIDTH), TILES_PER_IMAGE = ceil_div(P, TILE_HEIGHT) * TILES_ACROSS;
constexpr int TILES = ceil_div(IMAGES, TILE_IMAGES) * TILES_PER_IMAGE;
static_assert(sizeof(In) == 2 && PIECES % UNITS == 0 && STRIP_COLUMNS <= 16 * STRIPS);

struct Tile {
  int image, top, left;

  explicit Tile(u32 number)
      : image(number / TILES_PER_IMAGE * TILE_IMAGES),
        top(number % TILES_PER_IMAGE / TILES_ACROSS * TILE_HEIGHT),
        left(number % TILES_ACROSS * TILE_WIDTH) {}
};

// A thread's place in a copy or in the epilogue, where it has one unit of every DOWN-th pixel or column.
struct Piece {
  const u32 within = threadIdx.x % PIECES * 8, channel = blockIdx.x * SLAB + within, down = threadIdx.x / PIECES;

  bool exists() const { return PITCH % SLAB == 0 || channel < PITCH; }
};

// A thread's place in the matmuls. Its warp's output channels start at `within` in the slab.
struct Lane {
  const u32 number = threadIdx.x % 32, within = threadIdx.x / 32 % PIECES * 8, strip = threadIdx.x / 32 / PIECES;
  const u32 channel = blockIdx.x * SLAB + within;

  bool exists() const { return PITCH % SLAB == 0 || channel < PITCH; }
  u32 first_input_channel() const { return channel / (8 * UNITS) * (8 * UNITS); }
};

// Copies a column of ROWS pixels, or zeros where the image has none, to slots that are `step` elements apart.
template <int ROWS, int HEIGHT, int WIDTH>
inline void copy_column(In* to, int step, const In* images, int image, int top, int x, const Piece& piece) {
  const bool exists = piece.exists() & (image < IMAGES) & (u32(x) < WIDTH);
  const i64 first = ((i64(image) * HEIGHT + top) * WIDTH + x) * PITCH + piece.channel;
#pragma unroll
  for (int y = 0; y < ROWS; ++y)
    cp_async<8>(to + y * step, images, {first + i64(y) * WIDTH * PITCH, bool(exists & (u32(top + y) < HEIGHT))});
}

struct Halo {
  // Columns are sorted by their remainder modulo the stride, so that a tap's columns are neighbors.
  static constexpr int PER_PHASE = ceil_div(Columns::HALO, STRIDE_X), WIDTH = STRIDE_X * PER_PHASE;
  static constexpr int ROW_LENGTH = TILE_IMAGES * WIDTH * SLOT;
  static constexpr int slot_of(u32 x) { return x % STRIDE_X * PER_PHASE + x / STRIDE_X; }
  alignas(16) In slots[Rows::HALO][TILE_IMAGES][WIDTH][SLOT];

  void fill(const In* images, const Tile& tile) {
    const Piece piece;
    const int top = Rows::first_input(tile.top), left = Columns::first_input(tile.left);
#pragma unroll 1
    for (u32 column = piece.down; column < TILE_IMAGES * Columns::HALO; column += DOWN) {
      const int image = column / Columns::HALO, x = column % Columns::HALO;
      copy_column<Rows::HALO, H, W>(&slots[0][image][slot_of(x)][piece.within], ROW_LENGTH, images, tile.image + image,
                                    top, left + x, piece);
    }
  }

  // With HAS_PROLOGUE, applies a batch norm's `table` and PROLOGUE_ACTIVATION to the pixels that are not padding. Every
  // thread must call it, once the halo is visible.
  void apply_prologue(const float* table, const Tile& tile) {
    if constexpr (!HAS_PROLOGUE) return;
    if (const Piece piece; piece.exists()) {
      constexpr int SLOTS = Rows::HALO * TILE_IMAGES * WIDTH;
      const auto row = [&](int number) { return load<8>(table + number * PITCH + piece.channel); };
      const auto scales = row(SCALE_ROW), shifts = row(SHIFT_ROW);
      const int top = Rows::first_input(tile.top), left = Columns::first_input(tile.left);
#pragma unroll 2
      for (u32 slot = piece.down; slot < SLOTS; slot += DOWN) {
        const u32 column = slot % WIDTH, x = left + column % PER_PHASE * STRIDE_X + column / PER_PHASE;
        const u32 y = top + slot / (TILE_IMAGES * WIDTH), image = tile.image + slot / WIDTH % TILE_IMAGES;
        if (x >= W || y >= H || image >= IMAGES || (WIDTH > Columns::HALO && x - left >= Columns::HALO)) continue;
        In* own = &slots[0][0][0][piece.within] + slot * SLOT;
        const auto inputs = load<8>(own);
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[i] = activate<MathFor<In>>(PROLOGUE_ACTIVATION, fmaf(scales[i], inputs[i], shifts[i]), 0);
        store(own, values);
      }
    }
    __syncthreads();
  }

  // Returns the address of a strip's column in the first row. Spare columns repeat the last one.
  u32 address(const Lane& lane, u32 column) const {
    column = smaller<u32>(16 * lane.strip + column, STRIP_COLUMNS - 1);
    return shared_address(&slots[0][column / STRIP_WIDTH][column % STRIP_WIDTH][lane.within / (8 * UNITS) * 8 * UNITS]);
  }

  // Returns the bytes from there to a unit of the input at a window's position `x`.
  static constexpr int offset(int x, int unit) { return 2 * (slot_of(x / SPREAD_X) * SLOT + 8 * unit); }
};

// Returns the row of the tile to which a row of the halo contributes by tap `r`, or -1.
constexpr int output_row(int row, int r) {
  const int position = row * SPREAD_Y - Rows::position(0, r);
  return position >= 0 && position % STRIDE_Y == 0 && position / STRIDE_Y < TILE_HEIGHT ? position / STRIDE_Y : -1;
}
