// The loop around kernels/loss/pixel_loss.h. `logits` is only read: the results are the gradient and the totals.
#include "loss/pixel_loss.h"

#include "common/registry.hpp"
#include "common/thread_group.h"

static void pixel_loss(const Constants& constants, const Output& logits, const float* targets,
                       const float* class_weights, const float* loss_scale, float* gradient, float* parts,
                       double* totals) {
  const int classes = logits.channels, count = constants.at("PARTS"), columns = constants.at("COLUMNS");
  const i64 pixels = i64(logits.height) * logits.width, part_pixels = ceil_div<i64>(pixels, count);
  const float gradient_scale = float(constants.at("GRADIENT_SCALE")) * (loss_scale ? *loss_scale : 1);
  const PixelLossConfig config{classes, gradient_scale, float(constants.at("SMOOTHING")), class_weights};
  parallel_for(i64(logits.count) * count, 20 * part_pixels * classes, [&](i64 first, i64 last) {
    float* spare = scratch(classes);
    for (i64 number = first; number < last; ++number) {
      const i64 start = number / count * pixels + number % count * part_pixels;
      const i64 end = smaller(start + part_pixels, (number / count + 1) * pixels);
      float* part = parts + number * columns;
      memset(part, 0, columns * sizeof(float));
      double loss = 0;
      for (i64 pixel = start; pixel < end; ++pixel) {
        float* values = gradient ? gradient + pixel * classes : spare;
        memcpy(values, logits.data + pixel * classes, classes * sizeof(float));
        const PixelScore score = score_pixel(config, targets[pixel], ThreadGroup{}, [&](auto visit) {
          for (int c = 0; c < classes; ++c) visit(c, values[c]);
        });
        if (!score.counts) continue;
        loss += score.loss, part[CORRECT_COLUMN] += score.predicted == score.label, part[COUNTED_COLUMN] += 1;
        if (columns > FIRST_CLASS_COLUMN) count_overlap(score, classes, [&](int column) { part[column] += 1; });
      }
      part[LOSS_COLUMN] = loss;
    }
  });
  for (i64 sample = 0; sample < logits.count; ++sample)
    for (int column = 0; column < columns; ++column)
      add_parts(parts + sample * count * columns, count, columns, column, totals + sample * columns);
}
REGISTER_LOOP(pixel_loss);
