// The random adjustments of byte images: TrivialAugment's operations and color jitter. They give Pillow's results.
#pragma once
#include "augment/random.h"
#include "common/thread_group.h"

enum Policy { TRIVIAL_AUGMENT, TRIVIAL_AUGMENT_IN_PLACE, COLOR_JITTER };  // Mirrors ops/augmentation.py.

enum Operation {
  IDENTITY,
  BRIGHTNESS,
  CONTRAST,
  SATURATION,
  SHARPNESS,
  POSTERIZE,
  SOLARIZE,
  AUTOCONTRAST,
  EQUALIZE,
  SHEAR_X,  // This one and those after it move pixels.
  SHEAR_Y,
  TRANSLATE_X,
  TRANSLATE_Y,
  ROTATE,
  OPERATIONS
};

constexpr int LEVELS = 256, MAX_COLORS = 3, MAX_STRENGTH = 30, JITTERS = 3;
constexpr int FACTOR_ONE = 4096;  // Factors are in fixed point, so that both back ends round alike.

// Describes an image of 1 or 3 colors, which is stored as [color][y][x].
struct ByteImage {
  int colors, height, width;
  bool is_bgr;

  constexpr int pixels() const { return height * width; }
};

struct Color {
  int level[MAX_COLORS];

  int gray(ByteImage image) const {
    const int red = image.is_bgr ? level[2] : level[0], blue = image.is_bgr ? level[0] : level[2];
    return image.colors == 1 ? level[0] : (19595 * red + 38470 * level[1] + 7471 * blue + 0x8000) >> 16;
  }
};

// Returns the level that is `factor` times as far from `base` as `level` is.
inline int scale_from(int base, int level, int factor) {
  return smaller(larger(base * FACTOR_ONE + factor * (level - base), 0) / FACTOR_ONE, LEVELS - 1);
}

// Holds one image's random draw. To apply it, call `count` for each pixel if it `needs_histograms`, `fill_table` for
// each color, and then `write` for each pixel. The histograms and the tables have LEVELS entries for each color.
struct Adjustment {
  const int policy;
  const ByteImage image;
  int operation = IDENTITY;  // Color jitter has CONTRAST here, and scales brightness and saturation around it.
  int strength = 0, factor = FACTOR_ONE;
  int brightness = FACTOR_ONE, saturation = FACTOR_ONE, order = 0;
  float xx = 1, xy = 0, x0 = 0, yx = 0, yy = 1, y0 = 0;  // These map the result's coordinates to the image's.

  Adjustment(int policy, ByteImage image, float jitter, RandomBits bits) : policy(policy), image(image) {
    if (policy == COLOR_JITTER) draw_jitter(jitter, bits);
    else draw_operation(bits);
  }

  bool needs_histograms() const { return operation == CONTRAST || operation == AUTOCONTRAST || operation == EQUALIZE; }

  // Calls add(bin) for each histogram's entry that a pixel belongs to. Contrast has one histogram, of gray levels.
  template <class Add> void count(const u8* in, int pixel, Add add) const {
    const Color color = jittered(read(in, pixel), true);
    if (operation == CONTRAST) add(color.gray(image));
    else for_each_color([&](int c) { add(c * LEVELS + color.level[c]); });
  }

  // Writes what each level of a color becomes. All threads of the group must call it.
  void fill_table(const int* histograms, int color, u8* tables) const {
    const ThreadGroup group;
    const int* histogram = histograms + (operation == CONTRAST ? 0 : color * LEVELS);
    i64 sum = 0;
    int low = LEVELS - 1, high = 0;
    if (needs_histograms()) {
      for (int level = group.rank; level < LEVELS; level += group.size) {
        sum += i64(level) * histogram[level];
        if (histogram[level]) low = smaller(low, level), high = larger(high, level);
      }
      sum = group.sum(sum), low = group.min(low), high = group.max(high);
    }
    const int mean = (2 * sum + image.pixels()) / (2ll * image.pixels());
    for (int level = group.rank; level < LEVELS; level += group.size)
      tables[color * LEVELS + level] = new_level(level, histogram, mean, low, high);
  }

  void write(const u8* in, const u8* tables, int pixel, u8* out) const {
    Color color = {};
    if (policy == COLOR_JITTER) color = jittered(looked_up(jittered(read(in, pixel), true), tables), false);
    else if (operation >= SHEAR_X) color = moved(in, pixel);
    else if (operation == SHARPNESS) color = sharpened(in, pixel);
    else if (operation == SATURATION) color = saturated(read(in, pixel), factor);
    else color = looked_up(read(in, pixel), tables);
    for_each_color([&](int c) { out[c * image.pixels() + pixel] = color.level[c]; });
  }

 private:
  void draw_jitter(float jitter, RandomBits bits) {
    const float low = larger(1 - jitter, 0.f) * FACTOR_ONE, high = (1 + jitter) * FACTOR_ONE;
    const auto draw = [&](u32 word) { return int(low) + below(int(high) - int(low) + 1, word); };
    brightness = draw(bits.word[0]), factor = draw(bits.word[1]), saturation = draw(bits.word[2]);
    operation = CONTRAST, order = below(2 * JITTERS, bits.word[3]);
  }

  void draw_operation(RandomBits bits) {
    operation = below(policy == TRIVIAL_AUGMENT ? OPERATIONS : SHEAR_X, bits.word[0]);
    strength = below(MAX_STRENGTH + 1, bits.word[1]);
    const int signed_strength = bits.word[2] & 1 ? -strength : strength;
    factor = FACTOR_ONE + signed_strength * 99 * FACTOR_ONE / (100 * MAX_STRENGTH);
    const float shear = signed_strength * (0.99f / MAX_STRENGTH), shift = signed_strength * 32 / MAX_STRENGTH;
    if (operation == SHEAR_X) xy = shear;
    if (operation == SHEAR_Y) yx = shear;
    if (operation == TRANSLATE_X) x0 = -shift;
    if (operation == TRANSLATE_Y) y0 = -shift;
    if (operation != ROTATE) return;
    const float angle = signed_strength * (2.35619449f / MAX_STRENGTH);  // up to 135 degrees
    const float center_x = 0.5f * image.width, center_y = 0.5f * image.height;
    xx = yy = cosf(angle), yx = sinf(angle), xy = -yx;
    x0 = center_x - xx * center_x - xy * center_y, y0 = center_y - yx * center_x - yy * center_y;
  }

  // `low` and `high` are the image's darkest and brightest levels.
  int new_level(int level, const int* histogram, int mean, int low, int high) const {
    switch (operation) {
      case BRIGHTNESS: return scale_from(0, level, factor);
      case CONTRAST: return scale_from(mean, level, factor);
      case POSTERIZE: return level & -(1 << (strength + 2) / 5);  // This clears up to 6 bits.
      case SOLARIZE: return level * MAX_STRENGTH < 255 * (MAX_STRENGTH - strength) ? level : 255 - level;
      case AUTOCONTRAST: return low < high ? (smaller(larger(level, low), high) - low) * 255 / (high - low) : level;
      case EQUALIZE: {
        const int pixels_per_level = (image.pixels() - histogram[high]) / 255;
        if (!pixels_per_level) return level;
        u32 darker = pixels_per_level / 2;
        for (int other = 0; other < level; ++other) darker += histogram[other];
        return smaller(darker / pixels_per_level, 255u);
      }
      default: return level;
    }
  }

  // The loop has a constant length, so that a color stays in registers.
  template <class Visit> void for_each_color(Visit visit) const {
#pragma unroll
    for (int c = 0; c < MAX_COLORS; ++c)
      if (c < image.colors) visit(c);
  }

  Color read(const u8* in, int pixel) const {
    Color color = {};
    for_each_color([&](int c) { color.level[c] = in[c * image.pixels() + pixel]; });
    return color;
  }

  Color looked_up(Color color, const u8* tables) const {
    for_each_color([&](int c) { color.level[c] = tables[c * LEVELS + color.level[c]]; });
    return color;
  }

  Color scaled(Color color, int base, int by) const {
    for_each_color([&](int c) { color.level[c] = scale_from(base, color.level[c], by); });
    return color;
  }

  Color saturated(Color color, int by) const { return scaled(color, color.gray(image), by); }

  // Applies the jitters that come before the contrast, or those after it. The contrast has the place order / 2 among
  // the three, and an even order has the brightness before the saturation.
  Color jittered(Color color, bool before_contrast) const {
    if (policy != COLOR_JITTER) return color;
    for (int place = 0; place < JITTERS - 1; ++place)
      if ((place < order / 2) == before_contrast)
        color = place == order % 2 ? scaled(color, 0, brightness) : saturated(color, saturation);
    return color;
  }

  // Takes the nearest pixel, or black outside the image.
  Color moved(const u8* in, int pixel) const {
    const float x = pixel % image.width + 0.5f, y = pixel / image.width + 0.5f;
    const float column = xx * x + xy * y + x0, line = yx * x + yy * y + y0;
    const bool is_inside = column >= 0 && column < image.width && line >= 0 && line < image.height;
    return is_inside ? read(in, int(line) * image.width + int(column)) : Color{};
  }

  // Scales the difference from a 3x3 blur, whose center has 5 times the others' weight. The border stays as it is.
  Color sharpened(const u8* in, int pixel) const {
    const int x = pixel % image.width, y = pixel / image.width;
    Color color = read(in, pixel);
    if (x == 0 || y == 0 || x == image.width - 1 || y == image.height - 1) return color;
    for_each_color([&](int c) {
      int sum = 4 * color.level[c];
      for (int tap = 0; tap < 9; ++tap)
        sum += in[c * image.pixels() + pixel + (tap / 3 - 1) * image.width + tap % 3 - 1];
      color.level[c] = scale_from((sum + 6) / 13, color.level[c], factor);
    });
    return color;
  }
};
