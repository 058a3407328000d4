// Batch norm's channel sums and its affine map. The arithmetic between them is in kernels/norm/batch_norm.h.
#include "norm/norm.hpp"

namespace {

// Pixels are taken in lines of at least this many values, so that loops over few channels still fill the vectors.
constexpr int MIN_LINE_LENGTH = 128;
constexpr int LINES_IN_FLOAT = 32, MAX_SPLITS = 64;

int pixels_per_line(int channels) { return ceil_div(MIN_LINE_LENGTH, channels); }

std::vector<float> repeated(const float* values, int channels) {
  std::vector<float> line(i64(pixels_per_line(channels)) * channels);
  for (size_t i = 0; i < line.size(); ++i) line[i] = values[i % channels];
  return line;
}

// Returns the sums of kernels/norm/channel_sums.cu: all those of a, and then all those of a * d. The summation order
// does not depend on the number of threads.
std::vector<double> channel_sums(Images x, const float* dy) {
  const int channels = x.channels;
  const std::vector<float> pivots = repeated(x.data, channels);
  const i64 line = pivots.size(), size = x.pixels() * channels, piece = LINES_IN_FLOAT * line;
  const i64 pieces = ceil_div(size, piece), splits = smaller<i64>(pieces, MAX_SPLITS);
  std::vector<double> totals(splits * 2 * channels);
  parallel_for(splits, size / splits, [&](i64 first, i64 last) {
    float* __restrict__ sums = scratch(2 * line), * __restrict__ products = sums + line;
    const float* __restrict__ pivot = pivots.data();
    for (i64 split = first; split < last; ++split)
      for (i64 number = pieces * split / splits; number < pieces * (split + 1) / splits; ++number) {
        for (i64 i = 0; i < line; ++i) sums[i] = products[i] = 0;
        for (i64 at = number * piece; at < smaller(size, (number + 1) * piece); at += line) {
          const float *values = x.data + at, *gradients = dy ? dy + at : nullptr;
          for (i64 i = 0, length = smaller(line, size - at); i < length; ++i) {
            const float d = values[i] - pivot[i], a = gradients ? gradients[i] : d;
            sums[i] += a, products[i] += a * d;
          }
        }
        double* total = &totals[split * 2 * channels];
        for (i64 at = 0; at < line; at += channels)
          for (int c = 0; c < channels; ++c) total[c] += sums[at + c], total[channels + c] += products[at + c];
      }
  });
  for (i64 split = 1; split < splits; ++split)
    for (int i = 0; i < 2 * channels; ++i) totals[i] += totals[split * 2 * channels + i];
  return totals;
}

}  // namespace

void cpu::batch_norm_finalize(BatchNormConfig config, Images x, const float* dy, ChannelInputs inputs,
                              ChannelOutputs outputs) {
  const int channels = x.channels;
  const std::vector<double> totals = x.data ? channel_sums(x, dy) : std::vector<double>(2 * channels);
  for (int c = 0; c < channels; ++c) {
    const float in[4] = {inputs.of[0][c], inputs.of[1][c], inputs.of[2][c], inputs.of[3][c]};
    finalize_channel(config, in, totals[c], totals[channels + c], x.data ? x.data[c] : 0, outputs, c, channels);
  }
}

void cpu::affine(const float* x, const float* second, const float* table, const Output& out) {
  const auto row = [&](int number) { return repeated(table + i64(number) * out.channels, out.channels); };
  const std::vector<float> scales = row(SCALE_ROW), shifts = row(SHIFT_ROW), second_scales = row(SECOND_SCALE_ROW);
  const i64 line = scales.size(), size = out.pixels() * out.channels, piece = ceil_div<i64>(2048, line) * line;
  parallel_for(ceil_div(size, piece), piece, [&](i64 first, i64 last) {
    const float *scale = scales.data(), *shift = shifts.data(), *second_scale = second_scales.data();
    for (i64 start = first * piece; start < last * piece; start += piece) {
      const i64 end = smaller(start + piece, size);
      for (i64 at = start; at < end; at += line) {
        float* __restrict__ result = out.data + at;
        const i64 length = smaller(line, end - at);
        if (second)
          for (i64 i = 0; i < length; ++i)
            result[i] = scale[i] * x[at + i] + (second_scale[i] * second[at + i] + shift[i]);
        else
          for (i64 i = 0; i < length; ++i) result[i] = scale[i] * x[at + i] + shift[i];
      }
      out.finish(start, end - start);
    }
  });
}
