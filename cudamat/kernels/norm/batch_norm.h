// Batch norm's per-channel arithmetic. Both passes end in an affine map, whose coefficients this file computes.
#pragma once
#include "common/portable.h"
#include "norm/coefficients.h"

enum Pass { TRAINING_PASS, INFERENCE_PASS, BACKWARD_PASS };  // Mirrors ops/batch_norm.py.

struct BatchNormConfig {
  int pass;
  bool standard;
  float count, epsilon, running_decay, gradient_scale;
};

// Four per-channel vectors. The forward passes read gamma, beta, the running mean and the running dispersion, which is
// the variance if `standard` is set and otherwise the standard deviation. The backward pass reads the forward pass's
// scale, mean and inverse standard deviation.
struct ChannelInputs {
  const float* of[4];
};

// TRAINING_PASS writes the running mean and dispersion to `first` and `second`. BACKWARD_PASS writes the gradients of
// gamma and beta there.
struct ChannelOutputs {
  float *table, *first, *second;
};

// Writes one channel's coefficients. With d = x - pivot, `sum` and `products` are the sums of d and d * d or, in the
// backward pass, of dy and dy * d.
inline void finalize_channel(BatchNormConfig config, const float (&in)[4], float sum, float products, float pivot,
                             ChannelOutputs out, int channel, int pitch) {
  const auto row = [&](int number) -> float& { return out.table[number * pitch + channel]; };
  const float inverse_count = 1 / config.count;
  if (config.pass == BACKWARD_PASS) {
    const float scale = in[0], mean = in[1], inverse_std = in[2];
    const float gamma_gradient = (products - (mean - pivot) * sum) * inverse_std;
    const float second_scale = -scale * inverse_std * gamma_gradient * inverse_count;
    row(SCALE_ROW) = scale, row(SECOND_SCALE_ROW) = second_scale;
    row(SHIFT_ROW) = -scale * sum * inverse_count - second_scale * mean;
    out.first[channel] = config.gradient_scale * gamma_gradient, out.second[channel] = config.gradient_scale * sum;
    return;
  }
  float mean = in[2], std_dev = config.standard ? sqrtf(in[3] + config.epsilon) : in[3];
  if (config.pass == TRAINING_PASS) {
    const float offset = sum * inverse_count, variance = larger(products * inverse_count - offset * offset, 0.f);
    mean = pivot + offset, std_dev = sqrtf(variance + config.epsilon);
    const float dispersion = config.standard ? variance * (config.count / (config.count - 1)) : std_dev;
    out.first[channel] = config.running_decay * in[2] + (1 - config.running_decay) * mean;
    out.second[channel] = config.running_decay * in[3] + (1 - config.running_decay) * dispersion;
  }
  const float inverse_std = 1 / std_dev, scale = in[0] * inverse_std;
  row(SCALE_ROW) = scale, row(SHIFT_ROW) = in[1] - scale * mean;
  row(MEAN_ROW) = mean, row(INVERSE_STD_ROW) = inverse_std;
}
