// The three steps of group norm and global response norm. The formulas are in kernels/norm/frame_norm.h.
#include "norm/frame_norm.h"

#include <algorithm>

#include "common/registry.hpp"

namespace {

// Writes the sums of each part of each frame, laid out as [split][frame][channel][2].
void frame_norm_sums(const Constants& constants, const Output& out, const float* x, const float* dy) {
  const i64 pixels = constants.at("FRAME_PIXELS"), splits = out.count, frames = out.height, channels = out.channels / 2;
  const bool has_pivots = constants.at("KIND") == GROUP_NORM;
  parallel_for(frames * splits, 3 * (pixels / splits) * channels, [&](i64 first, i64 last) {
    float* __restrict__ pivots = scratch(3 * channels);
    float* __restrict__ plain = pivots + channels, * __restrict__ weighted = plain + channels;
    for (i64 task = first; task < last; ++task) {
      const i64 frame = task / splits, split = task % splits;
      const auto at = [=](i64 pixel) { return (frame * pixels + pixel) * channels; };
      const auto sample = [=](int which) { return x + at(pivot_pixel(pixels, which)); };
      const float *a = sample(0), *b = sample(1), *c = sample(2);
      for (i64 i = 0; i < channels; ++i) pivots[i] = has_pivots ? median_of(a[i], b[i], c[i]) : 0;
      std::fill_n(plain, channels, 0.f), std::fill_n(weighted, channels, 0.f);
      for (i64 pixel = pixels * split / splits, end = pixels * (split + 1) / splits; pixel < end; ++pixel) {
        const auto add = [&, inputs = x + at(pixel)](auto factor) {
#pragma omp simd
          for (i64 i = 0; i < channels; ++i) {
            const float d = inputs[i] - pivots[i];
            plain[i] += factor(i, d), weighted[i] += factor(i, d) * d;
          }
        };
        if (dy) add([gradients = dy + at(pixel)](i64 i, float) { return gradients[i]; });
        else add([](i64, float d) { return d; });
      }
      float* sums = out.at(split, frame, 0);
      for (i64 i = 0; i < channels; ++i) sums[2 * i] = plain[i], sums[2 * i + 1] = weighted[i];
    }
  });
}
REGISTER_LOOP(frame_norm_sums);

struct OneThread {
  const float* x;
  int channels, first, width;

  float input(i64 pixel, int channel) const { return x[pixel * channels + channel]; }

  template <class Term> float sum(Term term) const {
    double total = 0;
    for_each([&](int channel) { total += term(channel); });
    return total;
  }

  template <class Visit> void for_each(Visit visit) const {
    for (int channel = first; channel < first + width; ++channel) visit(channel);
  }
};

void frame_norm_table(const Constants& constants, const Output& out, const float* x, const ChannelTotals* sums,
                      const ChannelTotals* gradient_sums, const float* scale, const float* shift, float* scale_parts,
                      float* shift_parts) {
  const int kind = constants.at("KIND"), groups = constants.at("GROUPS"), width = out.channels / groups;
  const i64 pixels = constants.at("FRAME_PIXELS");
  const float epsilon = constants.at("EPSILON");
  const bool backward = gradient_sums;
  parallel_for(i64(out.count) * groups, i64(50) * width, [&](i64 first, i64 last) {
    for (i64 task = first; task < last; ++task) {
      const i64 at = task / groups * out.channels, gradient_at = backward ? at : 0;
      const OneThread team = {x + at * pixels, out.channels, int(task % groups) * width, width};
      const FrameGroup<OneThread> group = {team,
                                           out.channels,
                                           pixels,
                                           epsilon,
                                           sums + at,
                                           gradient_sums + gradient_at,
                                           scale,
                                           shift,
                                           out.data + at * ROWS_OF_TABLE,
                                           scale_parts + gradient_at,
                                           shift_parts + gradient_at};
      group.tabulate(kind, backward);
    }
  });
}
REGISTER_LOOP(frame_norm_table);

void frame_norm(const Constants& constants, const Output& out, const float* x, const float* dy, const float* table) {
  const i64 pixels = constants.at("FRAME_PIXELS"), channels = out.channels;
  const i64 cached_pixels = ceil_div<i64>(2048, channels);  // The epilogue takes this many at once.
  parallel_for(out.pixels(), 3 * channels, [&](i64 first, i64 last) {
    for (i64 end; first < last; first = end) {
      const i64 frame = first / pixels;
      end = smaller(smaller(last, first + cached_pixels), (frame + 1) * pixels);
      const auto row = [=](int number) { return table + (frame * ROWS_OF_TABLE + number) * channels; };
      const float *centers = row(CENTERS), *x_factors = row(X_FACTORS), *addends = row(ADDENDS);
      const float* dy_factors = row(DY_FACTORS);
      for (i64 at = first * channels; at < end * channels; at += channels) {
        float* __restrict__ values = out.data + at;
        for (i64 c = 0; c < channels; ++c) values[c] = x_factors[c] * (x[at + c] - centers[c]) + addends[c];
        if (dy)
          for (i64 c = 0; c < channels; ++c) values[c] += dy_factors[c] * dy[at + c];
      }
      out.finish(first * channels, (end - first) * channels);
    }
  });
}
REGISTER_LOOP(frame_norm);

}  // namespace
