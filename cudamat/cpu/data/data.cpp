// The loops that assemble a batch and its targets.
#include "data/data.hpp"

#include "common/dispatch.hpp"

namespace {

// Writes one channel of line `y` of a crop.
template <class Stored>
void crop_line(const Stored* row, const cpu::Rows& rows, Cropping config, Crop crop, int channel, float noise, int y,
               float* __restrict__ line) {
  int left = 0, right = config.width;
  for (; left < right && crop.is_padding(config, y, left); ++left) line[left] = 0;
  for (; left < right && crop.is_padding(config, y, right - 1); --right) line[right - 1] = 0;
  const i64 origin = crop.source(config, channel, y, 0);
  const auto fill = [&](auto value_at) {
    if (crop.mirrored)
      for (i64 x = left; x < right; ++x) line[x] = value_at(origin - x);
    else
      for (i64 x = left; x < right; ++x) line[x] = value_at(origin + x);
  };
  if (!rows.mean) fill([&](i64 at) { return row[at]; });
  else if (!rows.per_channel) fill([&](i64 at) { return (row[at] - rows.mean[at]) / rows.std_dev[at]; });
  else fill([&](i64 at) { return (row[at] - rows.mean[channel]) / rows.std_dev[channel]; });
  if (noise)
    for (i64 x = left; x < right; ++x) line[x] += noise;
}

// Turns a line for each channel into a line of pixels. A constant number of channels lets the compiler vectorize that.
void interleave(const float* __restrict__ lines, i64 width, int channels, float* __restrict__ pixels) {
  const auto copy = [&](auto count) {
    for (i64 x = 0; x < width; ++x)
      for (int channel = 0; channel < count; ++channel) pixels[x * count + channel] = lines[channel * width + x];
  };
  if (channels <= 4) with_constant<5>(channels, copy);
  else copy(channels);
}

}  // namespace

void cpu::gather_batch(Rows rows, const int* order, Cropping config, u64 key, u64 step, int first_sample,
                       const Output& out) {
  const i64 stored_size = i64(config.channels) * config.stored_height * config.stored_width;
  const bool flat = out.height * out.width == 1;
  const i64 line_size = i64(config.width) * config.channels;
  parallel_for(i64(out.count) * config.height, line_size, [&](i64 first, i64 last) {
    std::vector<float> noise(larger(rows.noisy_colors, 1));
    float* lines = flat ? nullptr : scratch(line_size);
    for (i64 position = first / config.height; position * config.height < last; ++position) {
      const Crop crop(config, key, step, first_sample + position);
      std::fill(noise.begin(), noise.end(), 0);
      draw_color_noise(rows.noisy_colors, key, step, first_sample + position, [&](int k, float z) {
        for (int color = 0; color < rows.noisy_colors; ++color)
          noise[color] += rows.noise[color * rows.noisy_colors + k] * z;
      });
      const i64 start = order[position] * stored_size, own = position * out.sample_size();
      const i64 top = larger(first - position * config.height, 0ll);
      const i64 bottom = smaller<i64>(last - position * config.height, config.height);
      const auto flat_line = [&](i64 channel, i64 y) { return own + (channel * config.height + y) * config.width; };
      const auto crop_sample = [&](const auto* row) {
        for (i64 y = top; y < bottom; ++y) {
          for (int channel = 0; channel < config.channels; ++channel) {
            float* line = flat ? out.data + flat_line(channel, y) : lines + i64(channel) * config.width;
            crop_line(row, rows, config, crop, channel, noise[channel % noise.size()], y, line);
          }
          if (!flat) interleave(lines, config.width, config.channels, out.data + own + y * line_size);
        }
      };
      if (rows.are_bytes) crop_sample(static_cast<const u8*>(rows.data) + start);
      else crop_sample(static_cast<const float*>(rows.data) + start);
      if (!flat || bottom - top == config.height) out.finish(own + top * line_size, (bottom - top) * line_size);
      else
        for (int c = 0; c < config.channels; ++c) out.finish(flat_line(c, top), (bottom - top) * config.width);
    }
  });
}

void cpu::one_hot(const float* indices, const Output& out) {
  parallel_for(out.count, out.channels, [&](i64 first, i64 last) {
    for (i64 frame = first; frame < last; ++frame)
      for (int channel = 0; channel < out.channels; ++channel) out.at(frame, 0, 0)[channel] = indices[frame] == channel;
    out.finish(first * out.channels, (last - first) * out.channels);
  });
}

void cpu::box_targets(const float* boxes, int count, const int* order, Cropping config, u64 key, u64 step,
                      int first_sample, ReceptiveFields fields, Images out) {
  const int positions = fields.rows * fields.columns;
  for (int slot = 0; slot < out.count; ++slot) {
    const Crop crop(config, key, step, first_sample + slot);
    for (int position = 0; position < positions; ++position)
      fields.write_targets(boxes + i64(order[slot]) * 4 * count, count, config, crop, position, out.at(slot, 0, 0));
  }
}
