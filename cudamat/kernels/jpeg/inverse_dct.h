// Decodes the blocks that the views need, with a thread for each, to the samples that libjpeg-turbo gives.
#pragma once
#include "jpeg/huffman.h"

namespace jpeg {

constexpr int zigzag_of(int y, int x) {
  const bool is_late = x + y > 7;  // The second half mirrors the first.
  const int row = is_late ? 7 - y : y, column = is_late ? 7 - x : x, diagonal = row + column;
  const int position = diagonal * (diagonal + 1) / 2 + (diagonal % 2 ? row : column);
  return is_late ? 63 - position : position;
}

// Transforms 8 coefficients, which lie STEP apart, into SIDE samples in their place, and drops DROPPED fraction bits.
// This is the transform of Loeffler, Ligtenberg and Moschytz with 13-bit constants. A reduced one averages its results.
template <int SIDE, int STEP, int DROPPED> inline void inverse_dct(int* x) {
  constexpr int SHIFT = DROPPED + (SIDE == 8 ? 0 : SIDE == 4 ? 1 : 2), HALF = 1 << (SHIFT - 1);
  const int x0 = x[0], x1 = x[STEP], x2 = x[2 * STEP], x3 = x[3 * STEP];
  const int x4 = x[4 * STEP], x5 = x[5 * STEP], x6 = x[6 * STEP], x7 = x[7 * STEP];
  const auto butterfly = [&](int i, int even, int odd) {
    x[i * STEP] = (even + odd + HALF) >> SHIFT, x[(SIDE - 1 - i) * STEP] = (even - odd + HALF) >> SHIFT;
  };
  if constexpr (SIDE == 8) {
    const int rotated = (x2 + x6) * 4433, low = rotated - x6 * 15137, high = rotated + x2 * 6270;
    const int sum = (x0 + x4) * 8192, difference = (x0 - x4) * 8192, all = (x1 + x3 + x5 + x7) * 9633;
    const int outer = (x1 + x7) * -7373, inner = (x3 + x5) * -20995;
    const int of_3_and_7 = all - (x3 + x7) * 16069, of_1_and_5 = all - (x1 + x5) * 3196;
    butterfly(0, sum + high, x1 * 12299 + outer + of_1_and_5);
    butterfly(1, difference + low, x3 * 25172 + inner + of_3_and_7);
    butterfly(2, difference - low, x5 * 16819 + inner + of_1_and_5);
    butterfly(3, sum - high, x7 * 2446 + outer + of_3_and_7);
  } else if constexpr (SIDE == 4) {
    const int rotated = x2 * 15137 - x6 * 6270;
    butterfly(0, x0 * 16384 + rotated, x1 * 20995 + x3 * 7373 - x5 * 4926 - x7 * 4176);
    butterfly(1, x0 * 16384 - rotated, x1 * 8697 - x3 * 17799 + x5 * 11893 - x7 * 1730);
  } else {
    butterfly(0, x0 * 32768, x1 * 29692 - x3 * 10426 + x5 * 6967 - x7 * 5906);
  }
}

struct InverseDct {
  static constexpr int THREADS = 128;
  static constexpr int SAMPLE_LIMIT = 512;  // Beyond this, libjpeg's plain code wraps around.
  short coefficients[64][THREADS];          // in zigzag order

  static int groups_of(const Plane& plane) { return ceil_div(plane.blocks.width * plane.blocks.height, +THREADS); }
  static int groups(const Image& image) {
    return groups_of(image.planes[0]) + groups_of(image.planes[1]) + groups_of(image.planes[2]);
  }

  template <class Group> void run(Group group, const Image& image, int number, int) {
    if (image.failure->in_codes) return;
    int component = 0;
    while (number >= groups_of(image.planes[component])) number -= groups_of(image.planes[component++]);
    const Scan& scan = image.scan;
    const Plane& plane = image.planes[component];
    group.each([&](int thread) {
      const int position = number * THREADS + thread, row = position / plane.blocks.width;
      if (row >= plane.blocks.height) return;
      const int column = position - row * plane.blocks.width, y = plane.blocks.top + row,
                x = plane.blocks.left + column;
      const int across = scan.across[component], down = scan.down[component];
      const int mcu = y / down * scan.mcus_across + x / across,
                slot = plane.first_slot + y % down * across + x % across;
      const int side = plane.side, pitch = plane.blocks.width * side;
      u8* out = plane.samples + (row * pitch + column) * side;
      bool is_exact = decode(image, component, image.blocks[mcu * scan.slots + slot], side == 1, thread);
      if (side == 8) is_exact &= transform<8, u64>(thread, out, pitch);
      else if (side == 4) is_exact &= transform<4, u32>(thread, out, pitch);
      else if (side == 2) is_exact &= transform<2, u16>(thread, out, pitch);
      else *out = to_byte((coefficients[0][thread] + 4) >> 3, is_exact);
      if (!is_exact) image.failure->in_range = true;
    });
  }

  // Decodes and dequantizes a block that `Index` has checked. Returns whether its coefficients are in range.
  bool decode(const Image& image, int component, Block block, bool is_dc_only, int thread) {
    const u16* quantizers = image.quantizers() + 64 * component;
    const Code* codes = image.codes();
    const u32* words = image.words();
    const int table = image.scan.component_tables >> (8 * component + 4) & 15;
    bool is_exact = true;
    const auto set = [&](int zigzag, int value) {
      const int scaled = value * quantizers[zigzag];
      const bool fits = is_in_range(scaled, COEFFICIENT_LIMIT);
      coefficients[zigzag][thread] = fits ? scaled : 0, is_exact &= fits;
    };
    set(0, block.dc);
    if (is_dc_only) return is_exact;
#pragma unroll
    for (int zigzag = 1; zigzag < 64; ++zigzag) coefficients[zigzag][thread] = 0;
    for (int zigzag = 1, bit = block.bit; zigzag < 64;) {
      const u32 ahead = bits_from(from_big_endian(words[bit >> 5]), from_big_endian(words[(bit >> 5) + 1]), bit);
      const Code code = look_up(codes, table, ahead);
      bit += code.bits(), zigzag += code.advance();
      if (zigzag <= 64) set(zigzag - 1, value_of(code, ahead));
    }
    return is_exact;
  }

  // Writes SIDE rows of one `Row` each. Returns whether all values stayed in range.
  template <int SIDE, class Row> bool transform(int thread, u8* out, int pitch) const {
    int x[64];
    bool is_exact = true;
#pragma unroll
    for (int i = 0; i < 64; ++i) x[i] = coefficients[zigzag_of(i / 8, i % 8)][thread];
#pragma unroll
    for (int column = 0; column < 8; ++column) inverse_dct<SIDE, 8, 11>(x + column);
#pragma unroll
    for (int i = 0; i < 8 * SIDE; ++i) is_exact &= is_in_range(x[i], COEFFICIENT_LIMIT);
    if (!is_exact) return false;
#pragma unroll
    for (int row = 0; row < SIDE; ++row) {
      inverse_dct<SIDE, 1, 18>(x + 8 * row);
      Row bytes = 0;
#pragma unroll
      for (int i = 0; i < SIDE; ++i) bytes |= Row(to_byte(x[8 * row + i], is_exact)) << 8 * i;
      *reinterpret_cast<Row*>(out + row * pitch) = bytes;
    }
    return is_exact;
  }

  static u8 to_byte(int sample, bool& is_exact) {
    is_exact &= is_in_range(sample, SAMPLE_LIMIT);
    return smaller(larger(sample + 128, 0), 255);
  }
};

}  // namespace jpeg
