// The operands of the CPU's network ops: float32, channels last, without padding.
#pragma once
#include <string.h>

#include "common/activation.h"
#include "norm/coefficients.h"

struct Images {
  float* data;
  int count, height, width, channels;

  i64 pixels() const { return i64(count) * height * width; }
  i64 sample_size() const { return i64(height) * width * channels; }
  float* at(i64 image, i64 y, i64 x) const { return data + ((image * height + y) * width + x) * channels; }
};

struct Window {
  int height, width, stride_y, stride_x, pad_y, pad_x, pad_bottom, pad_right, dilation_y, dilation_x;
};

// These apply `activate` and `activation_gradient` in place. They are in pointwise/activation.cpp, so that each loop
// does not get its own copy of every activation.
void activate_range(int activation, float* values, i64 length, float slope);
void activation_gradient_range(int activation, float* values, const float* saved, i64 length, float keep_prob,
                               float slope);

// An output with its epilogue, as in kernels/common/epilogue.cuh. An op writes its plain result to `data`, and then
// calls `finish` to apply the epilogue to each range while that is still in the cache.
struct Output : Images {
  float scale, slope, drop_scale, keep_prob, backward_slope;
  const float *bias, *addend, *residual, *saved, *saved_table;
  Images multiplier, broadcast_addend;  // These have one pixel, and may have one image or one channel.
  i64 bias_size;
  int activation, backward_activation;
  u32 drop_threshold;
  u64 key, step;

  bool is_plain() const {
    const bool has_operand = bias || multiplier.data || broadcast_addend.data || addend || residual;
    return scale == 1 && !has_operand && activation == LINEAR && !drop_threshold && backward_activation == LINEAR;
  }

  void finish(i64 first, i64 length) const {
    if (is_plain()) return;
    for (i64 done = 0; done < length; done += CHUNK) finish_chunk(first + done, smaller(CHUNK, length - done));
  }

  // Copies a range of `x` through the epilogue, a chunk at a time so that each is still in the cache.
  void copy_from(const float* x, i64 first, i64 last) const {
    for (; first < last; first += CHUNK) {
      const i64 length = smaller(CHUNK, last - first);
      memcpy(data + first, x + first, length * sizeof(float));
      finish_chunk(first, length);
    }
  }

  Output moved_to(float* place) const {
    Output moved = *this;
    moved.data = place;
    return moved;
  }

 private:
  static constexpr i64 CHUNK = 2048;

  // Calls visit(done, image, channel, count) for each run of a range that lies within one pixel.
  template <class Visit> void for_each_run(i64 first, i64 length, Visit visit) const {
    const i64 image_pixels = i64(height) * width;
    i64 image = first / sample_size(), pixel = first / channels % image_pixels;
    for (i64 done = 0, channel = first % channels; done < length; done += channels - channel, channel = 0) {
      visit(done, image, channel, smaller(channels - channel, length - done));
      if (++pixel == image_pixels) pixel = 0, ++image;
    }
  }

  // Sets each value of a range to formula(value, the value that `operand` broadcasts there).
  template <class Formula> void combine(const Images& operand, i64 first, i64 length, Formula formula) const {
    for_each_run(first, length, [&](i64 done, i64 image, i64 channel, i64 count) {
      float* __restrict__ values = data + first + done;
      const float* own = operand.at(operand.count > 1 ? image : 0, 0, 0);
      if (operand.channels == 1)
        for (i64 i = 0; i < count; ++i) values[i] = formula(values[i], own[0]);
      else
        for (i64 i = 0; i < count; ++i) values[i] = formula(values[i], own[channel + i]);
    });
  }

  void apply_backward(i64 first, i64 length) const {
    float inputs[CHUNK];
    if (saved_table)
      for_each_run(first, length, [&](i64 done, i64, i64 channel, i64 count) {
        const float *scale = saved_table + SCALE_ROW * channels, *shift = saved_table + SHIFT_ROW * channels;
        for (i64 i = 0; i < count; ++i)
          inputs[done + i] = scale[channel + i] * saved[first + done + i] + shift[channel + i];
      });
    activation_gradient_range(backward_activation, data + first, saved_table ? inputs : saved + first, length,
                              keep_prob, backward_slope);
  }

  void finish_chunk(i64 first, i64 length) const {
    float* __restrict__ values = data + first;
    const auto update = [&](auto formula) {
      for (i64 i = 0; i < length; ++i) values[i] = formula(values[i], first + i);
    };
    if (scale != 1) update([scale = scale](float x, i64) { return scale * x; });
    for (i64 done = 0, at = bias ? first % bias_size : 0; bias && done < length; done += bias_size - at, at = 0)
      for (i64 i = 0, run = smaller(bias_size - at, length - done); i < run; ++i) values[done + i] += bias[at + i];
    if (multiplier.data) combine(multiplier, first, length, [](float x, float factor) { return x * factor; });
    if (broadcast_addend.data) combine(broadcast_addend, first, length, [](float x, float term) { return x + term; });
    if (addend) update([&](float x, i64 at) { return x + addend[at]; });
    if (activation == RELU) update([](float x, i64) { return activate(RELU, x, 0); });
    else if (activation != LINEAR) activate_range(activation, values, length, slope);
    if (drop_threshold) drop(values, first, length);
    if (residual) update([&](float x, i64 at) { return x + residual[at]; });
    if (backward_activation == RELU && !saved_table)
      update([saved = saved, kept = keep_prob](float x, i64 at) {
        return activation_gradient(RELU, x, saved[at], kept, 0);
      });
    else if (backward_activation != LINEAR) apply_backward(first, length);
  }

  void drop(float* values, i64 first, i64 length) const {
    i64 pixel = first / channels;
    int channel = first % channels;
    for (i64 done = 0; done < length;) {
      const RandomBits bits = dropout_bits(key, step, pixel, channels, channel);
      const int run = smaller<i64>(smaller(8 - channel % 8, channels - channel), length - done);
      for (int i = 0; i < run; ++i, ++channel, ++done) {
        // A mask replaces a branch, which would be mispredicted half the time.
        const u32 mask = u32(is_dropped(bits.word[channel % 8 / 2], channel, drop_threshold)) - 1;
        float scaled = values[done] * drop_scale;
        u32 word;
        memcpy(&word, &scaled, sizeof word);
        word &= mask;
        memcpy(values + done, &word, sizeof word);
      }
      if (channel == channels) channel = 0, ++pixel;
    }
  }
};
