// Reads the segments of a JPEG file up to its coded data, as ITU-T T.81 lays them out.
//
// Only a flawless header of a sequential Huffman-coded image with one scan passes: gray, or YCbCr with sampling ratios
// that are powers of two.
#pragma once
#include <algorithm>

#include "jpeg/plan.h"
#include "metadata.hpp"

namespace jpeg {

struct HuffmanTable {
  Bytes counts, symbols;  // `counts` has the number of codes of each length from 1 to 16.

  bool operator==(const HuffmanTable& other) const {
    return counts.rest == other.counts.rest && symbols.rest == other.symbols.rest;
  }
};

struct Header {
  enum { SOF0 = 0xC0, SOF1, DHT = 0xC4, RST0 = 0xD0, SOI = 0xD8, EOI, SOS, DQT, DRI = 0xDD, APP0 = 0xE0, COM = 0xFE };
  static constexpr int MAX_SIDE = 65500, MAX_TABLES = 4;

  struct Component {
    int name, across, down, quantizer;
    HuffmanTable dc, ac;
  };

  int width = 0, height = 0, orientation = 1, count = 0, restart_interval = 0;
  Component components[MAX_COMPONENTS] = {};
  Bytes quantizers[MAX_TABLES];  // of 64 or 128 bytes each
  bool may_code_zeros = true;    // as in formats/jpeg.py
  Bytes data;                    // everything after the header

  explicit Header(Bytes file) {
    require(file.number(2) == (0xFF00 | SOI));
    for (int marker = 0; marker != SOS;) {
      require(file.byte() == 0xFF);
      marker = file.marker_code();
      const Bytes segment = file.take(size_t(file.number(2)) - 2);
      if (marker == SOF0 || marker == SOF1) read_frame(segment);
      else if (marker == DQT) read_quantizers(segment);
      else if (marker == DHT) read_huffman_tables(segment);
      else if (marker == DRI) require(segment.size() == 2), restart_interval = Bytes(segment).number(2);
      else if (marker == SOS) read_scan(segment);
      else if (marker >> 4 == APP0 >> 4) metadata.read(marker, segment);
      else require(marker == COM);
    }
    orientation = metadata.orientation(), data = file;
  }

 private:
  Metadata metadata;
  HuffmanTable tables[2][MAX_TABLES];

  void read_frame(Bytes segment) {
    require(!count && segment.byte() == 8);
    height = segment.number(2), width = segment.number(2), count = segment.byte();
    require(smaller(width, height) > 0 && larger(width, height) <= MAX_SIDE && (count == 1 || count == 3));
    int slots = 0;
    for (int i = 0; i < count; ++i) {
      const int name = segment.byte(), sampling = segment.byte(), across = sampling >> 4, down = sampling & 15;
      for (const int factor : {across, down}) require(factor == 1 || factor == 2 || factor == 4);
      for (int j = 0; j < i; ++j) require(name != components[j].name);
      // A scan of one component has one block in each MCU, whatever the frame says.
      components[i] = {name, count == 1 ? 1 : across, count == 1 ? 1 : down, segment.byte(), {}, {}};
      slots += components[i].across * components[i].down;
      require(components[i].quantizer < MAX_TABLES);
    }
    require(slots <= MAX_SLOTS && !segment.size());
  }

  void read_quantizers(Bytes segment) {
    while (segment.size()) {
      const int both = segment.byte(), is_wide = both >> 4, number = both & 15;
      require(is_wide <= 1 && number < MAX_TABLES);
      quantizers[number] = segment.take(64 << is_wide);
    }
  }

  void read_huffman_tables(Bytes segment) {
    while (segment.size()) {
      const int both = segment.byte(), is_ac = both >> 4, number = both & 15;
      require(is_ac <= 1 && number < MAX_TABLES);
      HuffmanTable& table = tables[is_ac][number];
      table.counts = segment.take(16);
      int total = 0;
      for (const u8 codes : table.counts.rest) total += codes;
      require(0 < total && total <= 256);
      table.symbols = segment.take(total);
      may_code_zeros &= !is_ac || !table.symbols.rest[0];
    }
  }

  void read_scan(Bytes segment) {
    require(count && segment.byte() == count);
    for (int i = 0; i < count; ++i) {
      Component& component = components[i];
      require(segment.byte() == component.name && quantizers[component.quantizer].size());
      const int both = segment.byte(), dc = both >> 4, ac = both & 15;
      require(dc < MAX_TABLES && ac < MAX_TABLES);
      component.dc = tables[0][dc], component.ac = tables[1][ac];
      require(component.dc.symbols.size() && component.ac.symbols.size());
    }
    require(segment.size() == 3);  // These select coefficients, but only in a progressive file.
    if (count == 1) return;
    require(metadata.is_ycbcr(components[0].name == 'R' && components[1].name == 'G' && components[2].name == 'B'));
    // Only a difference between the tables lets a thread find out which component it is decoding.
    const auto is_like_first = [&](const Component& own) {
      return own.dc == components[0].dc && own.ac == components[0].ac;
    };
    require(!std::all_of(components, components + count, is_like_first));
  }
};

}  // namespace jpeg
