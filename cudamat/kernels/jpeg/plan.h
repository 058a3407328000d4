// Describes the work of decoding baseline JPEG images, cropping them and resizing them. The host writes these structs.
//
// The work is a list of stages, and each stage is one launch, with a row of thread blocks for each image or view. A
// stage is a struct with its block's shared memory as members. Its `run` takes a `Group`, whose `each(f)` calls
// f(thread) for every thread and then waits for them all, and whose `any(f)` also returns whether a call returned true.
// The host runs the same stages, with a loop as its group. So only the calls of a group may write memory.
#pragma once
#include "common/portable.h"

namespace jpeg {

constexpr int MAX_COMPONENTS = 3, MAX_SLOTS = 10;  // A slot is the position of an 8x8 block within its MCU.
// Each thread decodes a span of the coded data. Spans have an odd number of words, which avoids bank conflicts.
constexpr int SPAN_WORDS = 33, SPANS_PER_TILE = 192;
// A Huffman table has a `Code` for each FAST_BITS bits, and subtables for the longer codes.
constexpr int FAST_BITS = 10, SUBTABLE_BITS = 16 - FAST_BITS, MAX_CODES = 7 << FAST_BITS;

// Holds the meaning of a Huffman code: how many `bits` it and its value take, the value's `size` in bits, and how many
// coefficients it advances by. With no bits, it holds the index of a subtable.
struct Code {
  static constexpr int END_OF_BLOCK = 64, INVALID = 127;  // These are advances.
  u16 packed;

  static Code of(int bits, int size, int advance) { return {u16(bits | size << 5 | advance << 9)}; }
  static Code link_to(int index) { return {u16(index >> SUBTABLE_BITS << 5)}; }
  int bits() const { return packed & 31; }
  int size() const { return packed >> 5 & 15; }
  int advance() const { return packed >> 9; }
  int subtable() const { return packed >> 5 << SUBTABLE_BITS; }
};

// A span ends where the next starts, and lies within one restart interval. An extra span follows the last.
struct Span {
  int bit, interval;
};

// Describes a file that the host has checked. Its data holds a quantization table for each component, in zigzag order,
// then the codes, the coded words without their stuffed zeros and markers, and the spans.
struct Scan {
  int width, height, orientation, components;
  int across[MAX_COMPONENTS], down[MAX_COMPONENTS];  // the blocks of each component in an MCU
  int slots, mcus_across, blocks, blocks_per_interval;
  u32 slot_components;   // 2 bits for each slot
  u32 component_tables;  // 8 bits for each component: the numbers of its DC table and, above that, its AC table
  int codes, spans;
  int words_at, spans_at, bytes;
  static constexpr int CODES_AT = MAX_COMPONENTS * 64 * sizeof(u16);

  int tiles() const { return ceil_div(spans, SPANS_PER_TILE); }
};

// Counts the blocks and sums the DC differences since the start of a restart interval, modulo 2^32.
struct alignas(16) Sums {
  u32 of[1 + MAX_COMPONENTS];
};

// Holds where a block's AC codes start, and its DC coefficient.
struct alignas(8) Block {
  int bit, dc;
};

struct Rectangle {
  int left, top, width, height;
};

// Holds the samples of one component, for the blocks that the views need.
struct Plane {
  u8* samples;
  Rectangle blocks;
  int side;  // the samples along a block's side: 8, or fewer in a reduced image
  int first_slot;
  int width, height;     // the samples of the whole component
  int shift_x, shift_y;  // The image has 2^shift pixels for each sample.
  bool smooth_x, smooth_y;
};

// A stage sets one of these flags if it cannot be sure to give libjpeg's bytes. The host then decodes that image.
struct Failure {
  int in_codes, in_range;
};

struct Image {
  Scan scan;
  const u8* data;
  Failure* failure;
  u32* starts;      // the decoder's state at the start of each span
  Sums* sums;       // for each span, the sums of the spans before it in its tile and its interval
  u32* tile_ends;   // the state after each tile, in even rounds and then in odd ones
  Sums* tile_sums;  // for each tile, the sums of its spans that lie in its last interval
  Block* blocks;
  Plane planes[MAX_COMPONENTS];
  int width, height;  // of the stored image, after any reduction
  Rectangle region;   // the part of the upright image that the views need
  bool to_gray;
  u32* pixels;  // the region, with red in the lowest byte

  const u16* quantizers() const { return reinterpret_cast<const u16*>(data); }
  const Code* codes() const { return reinterpret_cast<const Code*>(data + Scan::CODES_AT); }
  const u32* words() const { return reinterpret_cast<const u32*>(data + scan.words_at); }
  const Span* spans() const { return reinterpret_cast<const Span*>(data + scan.spans_at); }
};

// Holds a filter for each of `count` results. `table` has a row of their first sources, a row of their numbers of
// taps, and then a row for each tap's weights.
struct Filters {
  const int* table;
  int count;
};

// A view resizes `rows` rows of `pixels`, and writes them at `left` and `top` into planes of `width` by `height`.
struct View {
  const Failure* failure;
  const u32* pixels;
  int pitch, rows;
  Filters x, y;
  u32* narrowed;  // the rows after they are resized along x
  u8* out;
  int width, height, left, top, bands;
  bool is_mirrored, is_bgr;
  u8 background;
};

struct Pass {
  const Image* images;
  const View* views;
  int round;
};

}  // namespace jpeg
