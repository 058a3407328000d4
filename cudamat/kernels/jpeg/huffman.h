// Finds where each 8x8 block starts in a scan's coded data, with a thread for each span.
//
// A thread starts from a guess, and a Huffman decoder soon synchronizes by itself. A thread decodes its span again
// whenever the span before it ends in another state than it assumed (Weissenberger and Schmidt, 2021).
#pragma once
#include "jpeg/plan.h"

namespace jpeg {

// libjpeg's vector code computes with 16 bits, so it agrees with its plain code only on values within this limit.
constexpr int COEFFICIENT_LIMIT = 1 << 13;

inline bool is_in_range(u32 value, u32 limit) { return value + limit < 2 * limit; }

inline u32 from_big_endian(u32 word) {
#ifdef __CUDACC_RTC__
  return __byte_perm(word, 0, 0x0123);
#else
  return word << 24 | (word & 0xFF00) << 8 | (word >> 8 & 0xFF00) | word >> 24;
#endif
}

// Returns the 32 bits from `bit` on, given the word that holds it and the next.
inline u32 bits_from(u32 word, u32 next, int bit) { return (u64(word) << 32 | next) << (bit & 31) >> 32; }

inline Code look_up(const Code* codes, int table, u32 ahead) {
  const Code code = codes[table << FAST_BITS | ahead >> (32 - FAST_BITS)];
  return code.bits() ? code : codes[code.subtable() + (ahead >> 16 & ((1 << SUBTABLE_BITS) - 1))];
}

inline int value_of(Code code, u32 ahead) {
  const int range = 1 << code.size(), raw = ahead >> (32 - code.bits()) & (range - 1);
  return raw < range / 2 ? raw - range + 1 : raw;
}

// Holds a decoder's position. Between spans it is packed into a word, relative to the span's start, so that zero is
// both the first guess and the true state at the start of a restart interval.
struct State {
  int bit, slot, zigzag;

  static State unpack(u32 packed, int origin) {
    return {origin + int(packed >> 10), int(packed >> 6 & 15), int(packed & 63)};
  }
  u32 pack(int origin) const { return u32(bit - origin) << 10 | slot << 6 | zigzag; }
};

// Holds the Huffman tables and the coded data of a tile of spans, in shared memory.
struct Tile {
  static constexpr int THREADS = SPANS_PER_TILE;
  alignas(16) Code codes[MAX_CODES];
  u32 words[SPANS_PER_TILE * SPAN_WORDS + 3];

  // Copies a thread's part of the tile, which has the spans from `first` up to `last`.
  void load(const Image& image, int first, int last, int thread) {
    struct alignas(16) Eight {
      Code codes[8];
    };
    const Eight* own_codes = reinterpret_cast<const Eight*>(image.codes());
    for (int i = thread, count = image.scan.codes / 8; i < count; i += THREADS)
      reinterpret_cast<Eight*>(codes)[i] = own_codes[i];
    const int start = image.spans()[first].bit >> 5, count = (image.spans()[last].bit >> 5) + 2 - start;
    const u32* own_words = image.words() + start;
#pragma unroll 8
    for (int i = thread; i < count; i += THREADS) words[i] = from_big_endian(own_words[i]);
  }

  // Decodes from `at` until it reaches the bit `end` or `max_blocks`, and adds to `sums`. The tile starts in the word
  // of `origin`. With INDEXES, it also writes the `blocks`, and returns whether all was valid.
  template <bool INDEXES>
  bool walk(const Scan& scan, int origin, State& at, int end, Sums& sums, u32 max_blocks, Block* blocks) const {
    const int first_word = origin >> 5, slots = scan.slots;
    const u32 slot_components = scan.slot_components, component_tables = scan.component_tables;
    bool is_valid = true;
    while (at.bit < end && (!INDEXES || sums.of[0] < max_blocks)) {
      const int word = (at.bit >> 5) - first_word, component = slot_components >> 2 * at.slot & 3;
      const u32 ahead = bits_from(words[word], words[word + 1], at.bit);
      const Code code = look_up(codes, component_tables >> (8 * component + (at.zigzag ? 4 : 0)) & 15, ahead);
      at.bit += code.bits();
      if (!at.zigzag) {
        u32 dc = 0;
#pragma unroll
        for (int c = 0; c < MAX_COMPONENTS; ++c)
          if (c == component) dc = sums.of[1 + c] += value_of(code, ahead);
        if (INDEXES) blocks[sums.of[0]] = {at.bit, int(dc)}, is_valid &= is_in_range(dc, COEFFICIENT_LIMIT);
      }
      at.zigzag += code.advance();
      if (at.zigzag >= 64) {
        if (INDEXES) is_valid &= at.zigzag == 64 || code.advance() == Code::END_OF_BLOCK;
        at.zigzag = 0, at.slot = at.slot + 1 == slots ? 0 : at.slot + 1, ++sums.of[0];
      }
    }
    return is_valid;
  }
};

// Makes the states of a tile's spans agree, and sums their blocks. After round r, the first r + 1 tiles are certainly
// right, and nearly always all are after round 1. `Index` finds out.
struct Synchronize : Tile {
  Sums sums[THREADS];
  u16 starts[THREADS], ends[THREADS];
  bool is_stale[THREADS], opens_interval[THREADS];

  static int groups(const Image& image) { return image.scan.tiles(); }

  template <class Group> void run(Group group, const Image& image, int tile, int round) {
    const int tiles = image.scan.tiles(), first = tile * THREADS, count = smaller(image.scan.spans - first, +THREADS);
    const Span* spans = image.spans() + first;
    const u32* earlier_ends = image.tile_ends + (round + 1) % 2 * tiles;
    u32& tile_end = image.tile_ends[round % 2 * tiles + tile];
    const bool continues = round && tile && spans[-1].interval == spans[0].interval;
    const u32 tile_start = continues ? earlier_ends[tile - 1] : 0;
    if (round && tile_start == image.starts[first]) {
      return group.each([&](int thread) {
        if (!thread) tile_end = earlier_ends[tile];
      });
    }
    group.each([&](int thread) {
      load(image, first, first + count, thread);
      if (thread >= count) return;
      starts[thread] = !thread ? tile_start : round ? image.starts[first + thread] : 0;
      opens_interval[thread] = thread && spans[thread - 1].interval != spans[thread].interval;
      is_stale[thread] = true;
    });
    // Each iteration settles at least one more span.
    do {
      group.each([&](int thread) {
        if (thread >= count || !is_stale[thread]) return;
        const int end = spans[thread + 1].bit;
        State at = State::unpack(starts[thread], spans[thread].bit);
        Sums own{};
        walk<false>(image.scan, spans[0].bit, at, end, own, 0, nullptr);
        ends[thread] = at.pack(end), sums[thread] = own;
      });
    } while (group.any([&](int thread) {
      if (thread >= count) return false;
      is_stale[thread] = thread && !opens_interval[thread] && starts[thread] != ends[thread - 1];
      if (is_stale[thread]) starts[thread] = ends[thread - 1];
      return is_stale[thread];
    }));
    group.each([&](int field) {
      if (field > MAX_COMPONENTS) return;
      u32 total = 0;
      for (int i = 0; i < count; ++i) {
        const u32 before = opens_interval[i] ? 0 : total;
        total = before + sums[i].of[field], sums[i].of[field] = before;
      }
      image.tile_sums[tile].of[field] = total;
    });
    group.each([&](int thread) {
      if (thread < count) image.starts[first + thread] = starts[thread], image.sums[first + thread] = sums[thread];
      if (!thread) tile_end = ends[count - 1];
    });
  }
};

// Writes every block's position and DC coefficient, and checks the whole scan. If no check fails, each span ends where
// the next starts, and each interval has exactly its blocks, so the result is that of decoding in sequence.
struct Index : Tile {
  Sums carried;  // the sums of earlier tiles, for the interval that this tile starts in

  static int groups(const Image& image) { return image.scan.tiles(); }

  template <class Group> void run(Group group, const Image& image, int tile, int) {
    const Scan& scan = image.scan;
    const int first = tile * THREADS, count = smaller(scan.spans - first, +THREADS);
    const Span* spans = image.spans() + first;
    group.each([&](int thread) {
      load(image, first, first + count, thread);
      if (thread > MAX_COMPONENTS) return;
      u32 total = 0;
#pragma unroll 8
      for (int earlier = 0; earlier < tile; ++earlier) {
        const bool is_same_interval = image.spans()[(earlier + 1) * THREADS - 1].interval == spans[0].interval;
        total += is_same_interval * image.tile_sums[earlier].of[thread];
      }
      carried.of[thread] = total;
    });
    group.each([&](int thread) {
      if (thread >= count) return;
      const Span span = spans[thread], next = spans[thread + 1];
      Sums sums = image.sums[first + thread];
      for (int field = 0; field <= MAX_COMPONENTS; ++field)
        if (span.interval == spans[0].interval) sums.of[field] += carried.of[field];
      const int first_block = span.interval * scan.blocks_per_interval;
      const u32 blocks = smaller(scan.blocks_per_interval, scan.blocks - first_block);
      State at = State::unpack(image.starts[first + thread], span.bit);
      bool is_valid = walk<true>(scan, spans[0].bit, at, next.bit, sums, blocks, image.blocks + first_block);
      if (next.interval != span.interval) is_valid &= sums.of[0] == blocks && u32(next.bit - at.bit) < 8;
      else
        is_valid &= sums.of[0] <= blocks && at.bit >= next.bit && at.pack(next.bit) == image.starts[first + thread + 1];
      if (!is_valid) image.failure->in_codes = true;
    });
  }
};

}  // namespace jpeg
