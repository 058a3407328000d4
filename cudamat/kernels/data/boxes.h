// A localizer's targets. The contract is in ops/boxes.py.
#pragma once
#include "data/crop.h"

struct ReceptiveField {
  float start, stride, size;
};  // The receptive fields along one axis of the crop, in pixels.

struct ReceptiveFields {
  int rows, columns;
  ReceptiveField y, x;
  float unit;

  // Writes the four targets of one position, one plane apart. `boxes` holds each box's xmin, ymin, xmax and ymax.
  void write_targets(const float* boxes, int count, Cropping config, Crop crop, int position, float* targets) const {
    const float left = x.start + position % columns * x.stride, top = y.start + position / columns * y.stride;
    float best[4] = {}, max_visible = -1;
    for (const float* box = boxes; box < boxes + 4 * count; box += 4) {
      const float width = box[2] - box[0], height = box[3] - box[1];
      if (width <= 0 || height <= 0) continue;
      const float xmin = (crop.mirrored ? config.stored_width - box[2] : box[0]) - crop.left - left;
      const float ymin = box[1] - crop.top - top;
      const float across = smaller(xmin + width, x.size) - larger(xmin, 0.f);
      const float down = smaller(ymin + height, y.size) - larger(ymin, 0.f);
      const float visible = larger(across, 0.f) * larger(down, 0.f) / (width * height);
      // Rounding must not break ties between wholly visible boxes.
      if (visible > max_visible + 1e-5f) {
        max_visible = visible;
        best[0] = xmin;
        best[1] = ymin;
        best[2] = xmin + width;
        best[3] = ymin + height;
      }
    }
    for (int i = 0; i < 4; ++i) targets[i * rows * columns + position] = best[i] / unit;
  }
};
