// Batch norm's arithmetic for one channel. Both passes end in a map out = scale * x + shift, so this makes those.
#pragma once
#include "common/portable.h"

enum Pass { MEASURE, RECALL, MEASURE_GRADIENT };  // as in ops/batch_norm.py

// The rows of a table of coefficients. The backward pass's table has SECOND_SCALE, for the forward pass's input.
enum Row { SCALE_ROW, SHIFT_ROW, MEAN_ROW, INVERSE_DEVIATION_ROW, SECOND_SCALE_ROW = MEAN_ROW };

struct Normalisation {
  int pass;
  bool standard;
  float count, epsilon, kept, gradient_scale;
};

// Four vectors with a value per channel. The forward passes read gamma, beta, the running mean and the running spread.
// The backward pass reads the forward pass's scale, mean and inverse deviation.
struct ChannelInputs {
  const float* of[4];
};

// MEASURE writes the running mean and spread to `first` and `second`, and MEASURE_GRADIENT gamma's and beta's
// gradients.
struct ChannelOutputs {
  float *table, *first, *second;
};

// With d = x - pivot: `sum` and `products` are those of d and d * d or, in the backward pass, of dy and dy * d.
inline void settle_channel(Normalisation how, const float (&in)[4], float sum, float products, float pivot,
                           ChannelOutputs out, int channel, int pitch) {
  const auto row = [&](int number) -> float& { return out.table[number * pitch + channel]; };
  const float share = 1 / how.count;
  if (how.pass == MEASURE_GRADIENT) {
    const float scale = in[0], mean = in[1], inverse = in[2];
    const float gamma_gradient = (products - (mean - pivot) * sum) * inverse;
    const float second_scale = -scale * inverse * gamma_gradient * share;
    row(SCALE_ROW) = scale, row(SECOND_SCALE_ROW) = second_scale;
    row(SHIFT_ROW) = -scale * sum * share - second_scale * mean;
    out.first[channel] = how.gradient_scale * gamma_gradient, out.second[channel] = how.gradient_scale * sum;
    return;
  }
  float mean = in[2], deviation = how.standard ? sqrtf(in[3] + how.epsilon) : in[3];
  if (how.pass == MEASURE) {
    const float offset = sum * share, variance = larger(products * share - offset * offset, 0.f);
    mean = pivot + offset, deviation = sqrtf(variance + how.epsilon);
    const float spread = how.standard ? variance * (how.count / (how.count - 1)) : deviation;
    out.first[channel] = how.kept * in[2] + (1 - how.kept) * mean;
    out.second[channel] = how.kept * in[3] + (1 - how.kept) * spread;
  }
  const float inverse = 1 / deviation, scale = in[0] * inverse;
  row(SCALE_ROW) = scale, row(SHIFT_ROW) = in[1] - scale * mean;
  row(MEAN_ROW) = mean, row(INVERSE_DEVIATION_ROW) = inverse;
}
