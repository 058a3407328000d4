// Reads what a JPEG file's application segments say about its pixels: the orientation and the color space.
//
// Pillow reads more of these segments, and fails on some damaged ones. Such a file is declined, so that Pillow decides.
#pragma once
#include "bytes.hpp"

namespace jpeg {

class Metadata {
 public:
  void read(int marker, Bytes segment) {
    using namespace std::string_view_literals;
    if (marker == 0xE0 && segment.starts_with("JFIF")) {
      require(segment.size() >= 14 && segment.starts_with("JFIF\0"sv));
      has_jfif = true;
    } else if (marker == 0xE1 && segment.starts_with("Exif\0\0"sv)) {
      require(!has_exif);
      has_exif = true, read_exif(segment.from(6));
    } else if (marker == 0xE1 && segment.starts_with("http://ns.adobe.com/xap/1.0/")) {
      read_xmp(segment.rest);
    } else if (marker == 0xE2 && segment.starts_with("ICC_PROFILE")) {
      require(segment.size() >= 14);
    } else if (marker == 0xED && segment.starts_with("Photoshop 3.0\0"sv)) {
      check_resources(segment);
    } else if (marker == 0xEE && segment.starts_with("Adobe")) {
      adobe_transform = segment.from(11).byte();
    }
  }

  // Returns the EXIF orientation, from 1 to 8. Whether XMP's counts in its absence depends on Pillow's version.
  int orientation() const {
    require(exif_orientation >= 0 || !xmp_may_rotate);
    return 1 <= exif_orientation && exif_orientation <= 8 ? exif_orientation : 1;
  }

  // Returns whether three components are YCbCr, by libjpeg's rule.
  bool is_ycbcr(bool are_named_rgb) const {
    return has_jfif || (adobe_transform >= 0 ? adobe_transform != 0 : !are_named_rgb);
  }

 private:
  bool has_jfif = false, has_exif = false, xmp_may_rotate = false;
  int exif_orientation = -1, adobe_transform = -1;

  void read_exif(Bytes tiff) {
    enum { SHORT = 3, RATIONAL = 5, ORIENTATION = 0x112, X_RESOLUTION = 0x11A, RESOLUTION_UNIT = 0x128 };
    static constexpr u64 TYPE_BYTES[] = {0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4};
    if (!tiff.size()) return;
    require((tiff.is_big_endian = tiff.starts_with("MM")) || tiff.starts_with("II"));
    require(tiff.from(2).number(2) == 42);
    Bytes entries = tiff.from(tiff.from(4).number(4));
    u64 value_bytes = 0;
    bool is_intact = true;  // Pillow stops at the first value that lies outside the segment.
    for (int remaining = entries.number(2); remaining--;) {
      const u32 tag = entries.number(2), type = entries.number(2), count = entries.number(4);
      Bytes value = entries.take(4);
      if (tag == X_RESOLUTION) require(type == RATIONAL && count == 1);
      if (tag == RESOLUTION_UNIT) require(type == SHORT && count == 1);
      if (tag == ORIENTATION) {
        require(is_intact && type == SHORT && count == 1 && exif_orientation < 0);
        exif_orientation = value.number(2);
      } else if (type >= std::size(TYPE_BYTES)) {
        is_intact = false;
      } else if (const u64 size = TYPE_BYTES[type] * count; size > 4) {
        is_intact &= value.number(4) + size <= tiff.size() && (value_bytes += size) <= tiff.size();
      }
    }
  }

  void read_xmp(std::string_view text) {
    constexpr std::string_view NAME = "tiff:Orientation";
    for (size_t at; (at = text.find(NAME)) != text.npos;) {
      const Bytes after{text = text.substr(at + NAME.size())};
      const size_t digit = after.starts_with("=\"") ? 2 : after.starts_with(">") ? 1 : text.size();
      xmp_may_rotate |= digit < text.size() && '2' <= text[digit] && text[digit] <= '9';
    }
  }

  static void check_resources(Bytes segment) {
    const auto even = [](size_t offset) { return offset + offset % 2; };
    for (size_t at = 14; at < segment.size() && segment.from(at).starts_with("8BIM");) {
      at = even(at + 7 + segment.from(at + 6).byte());
      at = even(at + 4 + segment.from(at).number(4));
    }
  }
};

}  // namespace jpeg
