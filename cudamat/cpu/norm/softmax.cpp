// Computes a softmax or its logarithm or, if `dy` is not null, a gradient. The formulas are in kernels/norm/softmax.cu.
#include "common/registry.hpp"

static void softmax(const Constants& constants, const Output& out, const float* x, const float* dy) {
  // Each softmax has `length` values that lie `stride` apart.
  const bool across_channels = constants.at("ACROSS_CHANNELS"), is_log = constants.at("IS_LOG");
  const i64 length = constants.at("LENGTH") * (across_channels ? out.channels : 1);
  const i64 stride = across_channels ? 1 : constants.at("STRIDE") * out.channels, size = out.pixels() * out.channels;
  const auto finite_input = [=](i64 at) { return smaller(larger(x[at], -MAX_FLOAT), MAX_FLOAT); };
  parallel_for(size / length, 20 * length, [&](i64 first, i64 last) {
    for (i64 row = first; row < last; ++row) {
      const i64 start = row / stride * length * stride + row % stride, end = start + length * stride;
      double sum = 0, gradient_sum = 0;
      if (dy && !is_log) {
        for (i64 at = start; at < end; at += stride) gradient_sum += x[at] * dy[at];
        for (i64 at = start; at < end; at += stride) out.data[at] = x[at] * (dy[at] - float(gradient_sum));
        continue;
      }
      float maximum = -MAX_FLOAT;
      for (i64 at = start; at < end; at += stride) maximum = larger(maximum, finite_input(at));
      for (i64 at = start; at < end; at += stride) sum += out.data[at] = expf(finite_input(at) - maximum);
      if (dy) {
        for (i64 at = start; at < end; at += stride) gradient_sum += dy[at];
        for (i64 at = start; at < end; at += stride) out.data[at] = dy[at] - out.data[at] * float(gradient_sum / sum);
      } else if (is_log) {
        const float log_sum = log(sum);
        for (i64 at = start; at < end; at += stride) out.data[at] = (finite_input(at) - maximum) - log_sum;
      } else {
        for (i64 at = start; at < end; at += stride) out.data[at] /= float(sum);
      }
    }
  });
  parallel_for(size, 1, [&](i64 first, i64 last) { out.finish(first, last - first); });
}
REGISTER_LOOP(softmax);
