// Converts between float32 and the 16-bit float types on the host. The loops have no branches, so they vectorize.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace halves {

constexpr uint32_t SIGN = 0x80000000u, INFINITE = 0x7F800000u;
constexpr uint32_t BIAS_DIFFERENCE = (127 - 15) << 23, MIN_NORMAL = BIAS_DIFFERENCE + (1 << 23);  // of float16
constexpr int DROPPED_BITS = 13;

template <class To, class From> inline To with_bits_of(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Drops the lowest bits, and rounds to nearest even.
inline uint32_t shifted(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline void to_bfloat16(const uint32_t* floats, uint16_t* out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = (floats[i] & ~SIGN) > INFINITE ? 0x7FC0 : shifted(floats[i], 16);
}

inline void to_float16(const uint32_t* floats, uint16_t* out, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const uint32_t size = floats[i] & ~SIGN, normal = shifted(size - BIAS_DIFFERENCE, DROPPED_BITS);
    // The last bit of a sum with 0.5 is worth 2^-24, as is that of a subnormal, so the addition rounds it.
    const uint32_t subnormal = with_bits_of<uint32_t>(with_bits_of<float>(size) + 0.5f) & 0xFFFF;
    const uint32_t rounded = size < MIN_NORMAL ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
    out[i] = (floats[i] & SIGN) >> 16 | (size > INFINITE ? 0x7E00 : rounded);
  }
}

inline void from_float16(const uint16_t* stored, uint32_t* out, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const int32_t size = stored[i] & 0x7FFF;
    const uint32_t normal = (size << DROPPED_BITS) + BIAS_DIFFERENCE;
    const uint32_t subnormal = with_bits_of<uint32_t>(float(size) / (1 << 24));
    out[i] = uint32_t(stored[i] & 0x8000) << 16 | (size < 0x400 ? subnormal : normal) | (size < 0x7C00 ? 0 : INFINITE);
  }
}

}  // namespace halves
