// Turns a JPEG file into a `Scan` and its data, which the device can decode wherever that data is copied.
#pragma once
#include <vector>

#include "header.hpp"

namespace jpeg {

constexpr size_t ALIGNMENT = 16;
constexpr size_t MAX_SCAN_BYTES = 128 << 20;  // Positions of bits must fit an int.
constexpr size_t MAX_TABLE_BYTES = Scan::CODES_AT + MAX_CODES * sizeof(Code);

inline size_t aligned(size_t bytes) { return ceil_div(bytes, ALIGNMENT) * ALIGNMENT; }

// Fills the lookup table `number` of `codes`, and appends its subtables from the index `used` on.
inline void build_table(const HuffmanTable& table, bool is_ac, int number, Code* codes, int& used) {
  const Code invalid = Code::of(16, 0, Code::INVALID);
  Code* fast = codes + (number << FAST_BITS);
  std::fill_n(fast, 1 << FAST_BITS, invalid);
  Bytes counts = table.counts, symbols = table.symbols;
  for (int length = 1, start = 0; length <= 16; ++length) {  // `start` is the next code, padded to 16 bits.
    const int covered = 1 << (16 - length);
    for (int remaining = counts.byte(); remaining--; start += covered) {
      const int symbol = symbols.byte(), size = symbol & 15, run = symbol >> 4;
      require(start + covered < 1 << 16 && (is_ac || !run));  // No code is all ones.
      const Code code = Code::of(length + size, size, is_ac && !size && run != 15 ? Code::END_OF_BLOCK : run + 1);
      Code& first = fast[start >> SUBTABLE_BITS];
      if (length <= FAST_BITS) {
        std::fill_n(&first, covered >> SUBTABLE_BITS, code);
        continue;
      }
      if (first.bits()) {
        require(used + (1 << SUBTABLE_BITS) <= MAX_CODES);
        std::fill_n(codes + used, 1 << SUBTABLE_BITS, invalid);
        first = Code::link_to(used), used += 1 << SUBTABLE_BITS;
      }
      std::fill_n(codes + first.subtable() + start % (1 << SUBTABLE_BITS), covered, code);
    }
  }
}

inline void write_tables(const Header& header, Scan& scan, u8* data) {
  u16* quantizers = reinterpret_cast<u16*>(data);
  std::vector<std::pair<HuffmanTable, bool>> distinct;
  for (int c = 0; c < header.count; ++c) {
    const Header::Component& component = header.components[c];
    Bytes values = header.quantizers[component.quantizer];
    for (int i = 0, width = values.size() / 64; i < 64; ++i) quantizers[64 * c + i] = values.number(width);
    for (const bool is_ac : {false, true}) {
      const std::pair table{is_ac ? component.ac : component.dc, is_ac};
      const size_t number = std::find(distinct.begin(), distinct.end(), table) - distinct.begin();
      if (number == distinct.size()) distinct.push_back(table);
      scan.component_tables |= number << (8 * c + 4 * is_ac);
    }
  }
  scan.codes = distinct.size() << FAST_BITS;
  for (size_t i = 0; i < distinct.size(); ++i)
    build_table(distinct[i].first, distinct[i].second, i, reinterpret_cast<Code*>(data + Scan::CODES_AT), scan.codes);
}

inline Scan layout_of(const Header& header) {
  Scan scan{};
  scan.width = header.width, scan.height = header.height, scan.orientation = header.orientation;
  scan.components = header.count;
  for (int c = 0; c < header.count; ++c) {
    scan.across[c] = header.components[c].across, scan.down[c] = header.components[c].down;
    for (int i = 0; i < scan.across[c] * scan.down[c]; ++i) scan.slot_components |= c << 2 * scan.slots++;
  }
  scan.mcus_across = ceil_div(scan.width, 8 * *std::max_element(scan.across, scan.across + MAX_COMPONENTS));
  const int mcus_down = ceil_div(scan.height, 8 * *std::max_element(scan.down, scan.down + MAX_COMPONENTS));
  scan.blocks = scan.mcus_across * mcus_down * scan.slots;
  scan.blocks_per_interval = header.restart_interval ? header.restart_interval * scan.slots : scan.blocks;
  return scan;
}

// Returns true if the bytes have 64 zeros in a row, and perhaps if they have 32.
inline bool may_have_hole(std::string_view bytes) {
  static constexpr char ZEROS[32] = {};
  for (size_t at = 0; at + sizeof ZEROS <= bytes.size(); at += sizeof ZEROS)
    if (!bytes[at] && !memcmp(&bytes[at], ZEROS, sizeof ZEROS)) return true;
  return false;
}

// Copies the coded data to `out`, without its stuffed zeros and its markers, and returns its spans.
inline std::vector<Span> unstuff(const Header& header, int intervals, u8* out, size_t capacity) {
  std::vector<Span> spans;
  Bytes data = header.data;
  size_t length = 0;
  for (int interval = 0; interval < intervals; ++interval) {
    const size_t start = length;
    int marker = 0;
    while (!marker) {
      const size_t count = data.rest.find('\xFF') + 1;
      require(count && count <= capacity - length);
      memcpy(out + length, data.take(count).rest.data(), count);
      const bool is_stuffed = !Bytes(data).byte();
      marker = data.marker_code(), length += count - !is_stuffed;
      require(is_stuffed || marker);
    }
    require(length > start && marker == (interval + 1 < intervals ? Header::RST0 + interval % 8 : Header::EOI));
    for (size_t at = start; at < length; at += 4 * SPAN_WORDS) spans.push_back({int(8 * at), interval});
    require(spans.size() * sizeof(Span) <= capacity);
  }
  require(header.may_code_zeros || !may_have_hole(header.data.rest.substr(0, header.data.size() - data.size())));
  spans.push_back({int(8 * length), intervals});
  return spans;
}

// Writes a file's data, which takes the `bytes` of the result, to the aligned address `out`.
inline Scan prepare(Bytes file, u8* out, size_t capacity) {
  constexpr size_t LOOKAHEAD = 8;  // The decoder loads the word after the last.
  const Header header(file);
  Scan scan = layout_of(header);
  capacity = smaller(capacity, MAX_SCAN_BYTES);
  require(capacity >= MAX_TABLE_BYTES);
  require(size_t(scan.blocks) <= 4 * header.data.size());  // A block takes at least two bits.
  write_tables(header, scan, out);
  scan.words_at = Scan::CODES_AT + scan.codes * sizeof(Code);
  const int intervals = ceil_div(scan.blocks, scan.blocks_per_interval);
  const std::vector<Span> spans = unstuff(header, intervals, out + scan.words_at, capacity - scan.words_at);
  const size_t end = scan.words_at + spans.back().bit / 8;
  scan.spans = spans.size() - 1, scan.spans_at = aligned(end + LOOKAHEAD);
  scan.bytes = aligned(scan.spans_at + spans.size() * sizeof(Span));
  require(size_t(scan.bytes) <= capacity);
  memset(out + end, 0, scan.spans_at - end);
  memcpy(out + scan.spans_at, spans.data(), spans.size() * sizeof(Span));
  return scan;
}

}  // namespace jpeg
