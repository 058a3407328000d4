// Reads a stranger's bytes, with every access checked.
#pragma once
#include <string_view>

#include "common/portable.h"

namespace jpeg {

// Thrown for a file that is damaged, unusual or too large. The CPU's decoder then reads it, or says what is wrong.
struct Declined {};

inline void require(bool condition) {
  if (!condition) throw Declined{};
}

struct Bytes {
  std::string_view rest;
  bool is_big_endian = true;

  size_t size() const { return rest.size(); }
  bool starts_with(std::string_view prefix) const { return rest.substr(0, prefix.size()) == prefix; }

  Bytes take(size_t count) {
    require(count <= size());
    const Bytes taken{rest.substr(0, count), is_big_endian};
    rest.remove_prefix(count);
    return taken;
  }

  // Takes an unsigned number of up to 4 bytes.
  u32 number(int count) {
    const std::string_view digits = take(count).rest;
    u32 value = 0;
    for (int i = 0; i < count; ++i) value = value << 8 | u8(digits[is_big_endian ? i : count - 1 - i]);
    return value;
  }

  int byte() { return number(1); }

  // Takes the code that follows a byte of 0xFF, and any more such bytes that fill the space before it.
  int marker_code() {
    int code = byte();
    while (code == 0xFF) code = byte();
    return code;
  }

  Bytes from(size_t offset) const {
    Bytes copy = *this;
    return copy.take(offset), copy;
  }
};

}  // namespace jpeg
