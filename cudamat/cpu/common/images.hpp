// The operands of the CPU's network ops: float32, channels last, without padding.
#pragma once
#include <string.h>

#include "common/activation.h"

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
  const float *bias, *addend, *saved;
  i64 bias_size;
  int activation, backward_activation;
  u32 drop_threshold;
  u64 key, step;

  void finish(i64 first, i64 length) const {
    constexpr i64 CHUNK = 2048;
    for (i64 done = 0; done < length; done += CHUNK) finish_chunk(first + done, smaller(CHUNK, length - done));
  }

 private:
  void finish_chunk(i64 first, i64 length) const {
    float* __restrict__ values = data + first;
    const auto update = [&](auto formula) {
      for (i64 i = 0; i < length; ++i) values[i] = formula(values[i], first + i);
    };
    if (scale != 1) update([scale = scale](float x, i64) { return scale * x; });
    for (i64 done = 0, at = bias ? first % bias_size : 0; bias && done < length; done += bias_size - at, at = 0)
      for (i64 i = 0, run = smaller(bias_size - at, length - done); i < run; ++i) values[done + i] += bias[at + i];
    if (addend) update([&](float x, i64 at) { return x + addend[at]; });
    if (activation == RELU) update([](float x, i64) { return activate(RELU, x, 0); });
    else if (activation != LINEAR) activate_range(activation, values, length, slope);
    if (drop_threshold) drop(values, first, length);
    if (backward_activation == RELU)
      update([saved = saved, kept = keep_prob](float x, i64 at) {
        return activation_gradient(RELU, x, saved[at], kept, 0);
      });
    else if (backward_activation != LINEAR)
      activation_gradient_range(backward_activation, values, saved + first, length, keep_prob, backward_slope);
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
