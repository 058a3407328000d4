// The loops around the headers in kernels/augment. Only `augment_occlude` writes through its `Output`.
#include "augment/adjustments.h"
#include "augment/occlusion.h"
#include "common/registry.hpp"

static void augment_bytes(const Constants& constants, const Output&, const u8* rows, const int* order, const i64* step,
                          u8* out) {
  const auto number = [&](const char* name) { return int(constants.at(name)); };
  const ByteImage shape{number("COLORS"), number("HEIGHT"), number("WIDTH"), number("IS_BGR") != 0};
  const int batch = number("BATCH"), frames = number("FRAMES"), first_sample = number("FIRST_SAMPLE");
  const int policy = number("POLICY");
  const float jitter = constants.at("JITTER");
  const u64 key = constants.at("KEY");
  const i64 size = i64(shape.colors) * shape.pixels();
  order += *step / number("REPEATS") % number("LINES") * batch;
  parallel_for(i64(batch) * frames, 10 * size, [&](i64 first, i64 last) {
    for (i64 image = first; image < last; ++image) {
      const Adjustment adjustment(policy, shape, jitter, philox(key, *step, first_sample + image / frames));
      const u8* in = rows + (i64(order[image / frames]) * frames + image % frames) * size;
      int histograms[MAX_COLORS * LEVELS] = {};
      u8 tables[MAX_COLORS * LEVELS];
      if (adjustment.needs_histograms())
        for (int pixel = 0; pixel < shape.pixels(); ++pixel)
          adjustment.count(in, pixel, [&](int bin) { ++histograms[bin]; });
      for (int color = 0; color < shape.colors; ++color) adjustment.fill_table(histograms, color, tables);
      for (int pixel = 0; pixel < shape.pixels(); ++pixel) adjustment.write(in, tables, pixel, out + image * size);
    }
  });
}
REGISTER_LOOP(augment_bytes);

static void augment_draw_mix(const Constants& constants, const Output&, const i64* step, Mix* mix) {
  *mix = random_mix(constants.at("MIXUP"), constants.at("CUTMIX"), constants.at("PROBABILITY"), constants.at("HEIGHT"),
                    constants.at("WIDTH"), constants.at("KEY"), *step);
}
REGISTER_LOOP(augment_draw_mix);

static void augment_draw_erasures(const Constants& constants, const Output&, const i64* step, Erasure* erasures) {
  for (int sample = 0; sample < constants.at("BATCH"); ++sample)
    erasures[sample] = random_erasure(constants.at("PROBABILITY"), constants.at("HEIGHT"), constants.at("WIDTH"),
                                      constants.at("KEY"), *step, constants.at("FIRST_SAMPLE") + sample);
}
REGISTER_LOOP(augment_draw_erasures);

static void augment_occlude(const Constants& constants, const Output& out, const float* x, const Mix* mix,
                            const Erasure* erasures) {
  const int height = constants.at("HEIGHT"), width = constants.at("WIDTH");
  const i64 size = out.sample_size(), channels = size / height / width;
  const bool is_flat = constants.at("IS_FLAT");
  const i64 channel_stride = is_flat ? height * width : 1, pixel_stride = is_flat ? 1 : channels;
  parallel_for(out.count, 4 * size, [&](i64 first, i64 last) {
    for (i64 sample = first; sample < last; ++sample) {
      const Occlusion occlusion(sample, out.count, mix, erasures);
      const float *own = x + sample * size, *other = x + occlusion.partner * size;
      for (int line = 0; line < height; ++line)
        for (int column = 0; column < width; ++column)
          for (int channel = 0; channel < channels; ++channel) {
            const i64 at = (line * width + column) * pixel_stride + channel * channel_stride;
            out.data[sample * size + at] = occlusion.applied(own[at], other[at], channel, line, column);
          }
      out.finish(sample * size, size);
    }
  });
}
REGISTER_LOOP(augment_occlude);
