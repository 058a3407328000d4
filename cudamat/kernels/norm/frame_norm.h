// The arithmetic of group norm and global response norm, for both back ends. Either pass has three steps:
//
//   1. Each channel of each frame gets two sums over the pixels, of a and of a * d. d is x minus the channel's pivot,
//      and a is d in the forward pass and dy in the backward pass.
//   2. Each group turns its sums into a table, with the coefficients of each channel.
//   3. y or dx is x_factor * (x - center) + addend + dy_factor * dy.
#pragma once
#include "norm/statistics.h"

enum FrameNormKind { GROUP_NORM, GLOBAL_RESPONSE_NORM };                   // As in ops/frame_norm.py.
enum TableRow { CENTERS, X_FACTORS, ADDENDS, DY_FACTORS, ROWS_OF_TABLE };  // A frame's table has these rows.

struct alignas(8) ChannelTotals {
  float plain, weighted;
};

// Group norm subtracts a pivot, so that a large mean does not cancel the variance. The pivot is the median of three
// pixels that lie apart, because a single one may be an outlier, as a corner often is.
constexpr i64 pivot_pixel(i64 pixels, int which) { return pixels * (237 + 293 * which) / 1009; }
inline float median_of(float a, float b, float c) { return larger(smaller(a, b), smaller(larger(a, b), c)); }

// Makes the table of one group of one frame. The pointers are to that frame's first channel.
//
// `Team` stands for the threads that share the group, whose `width` channels start at `first`. team.sum(term) adds
// term(channel) over those, and team.for_each(visit) visits each of them once. team.input(pixel, channel) reads x.
template <class Team> struct FrameGroup {
  Team team;
  int pitch;
  i64 pixels;
  float epsilon;
  const ChannelTotals *sums, *gradient_sums;
  const float *scale, *shift;
  float *table, *scale_parts, *shift_parts;

  // Writes the group's coefficients and, in the backward pass, its frame's part of the parameters' gradients.
  void tabulate(int kind, bool backward) const {
    if (kind == GROUP_NORM) group_norm(backward);
    else global_response_norm(backward);
  }

  // Writes zeros to the frame's padding, which follows its `channels`.
  void clear_padding(int channels, bool backward) const {
    for (int c = channels; c < pitch; ++c) {
      write(c, 0, 0, 0, 0);
      if (backward) scale_parts[c] = shift_parts[c] = 0;
    }
  }

 private:
  void write(int c, float center, float x_factor, float addend, float dy_factor) const {
    const float column[ROWS_OF_TABLE] = {center, x_factor, addend, dy_factor};
    for (int row = 0; row < ROWS_OF_TABLE; ++row) table[i64(row) * pitch + c] = column[row];
  }

  float pivot(int c) const {
    const auto sample = [&](int which) { return team.input(pivot_pixel(pixels, which), c); };
    return median_of(sample(0), sample(1), sample(2));
  }

  NormStatistics group_statistics() const {
    NormStatistics own = {pivot(team.first), 0, 0, 1 / (float(pixels) * team.width)};
    const auto mean = [&](int c) { return sums[c].plain / pixels; };  // It is relative to the channel's pivot.
    own.offset = team.sum([&](int c) { return (pivot(c) - own.pivot) + mean(c); }) / team.width;
    const float variances = team.sum([&](int c) {
      const float distance = own.centered(pivot(c)) + mean(c);
      return larger(sums[c].weighted / pixels - mean(c) * mean(c), 0.f) + distance * distance;
    });
    own.inverse_std = 1 / sqrtf(variances / team.width + epsilon);
    return own;
  }

  // y = scale * z + shift, and dx = (dz - mean(dz) - z * mean(dz * z)) / std, where dz = scale * dy.
  void group_norm(bool backward) const {
    const NormStatistics own = group_statistics();
    const auto write_line = [&](int c, float z_factor, float addend, float dy_factor) {
      const float x_factor = z_factor * own.inverse_std;
      write(c, own.pivot, x_factor, addend - x_factor * own.offset, dy_factor);
    };
    if (!backward) return team.for_each([&](int c) { write_line(c, scale[c], shift[c], 0); });
    const auto dscale = [&](int c) {
      return (gradient_sums[c].weighted + own.centered(pivot(c)) * gradient_sums[c].plain) * own.inverse_std;
    };
    const float mean = team.sum([&](int c) { return scale[c] * gradient_sums[c].plain; }) * own.coupling;
    const float weighted_mean = team.sum([&](int c) { return scale[c] * dscale(c); }) * own.coupling;
    team.for_each([&](int c) {
      write_line(c, -weighted_mean * own.inverse_std, -mean * own.inverse_std, scale[c] * own.inverse_std);
      scale_parts[c] = dscale(c), shift_parts[c] = gradient_sums[c].plain;
    });
  }

  // y = x * (1 + scale * response) + shift, where response = norm / (mean(norm) + epsilon). All pivots are 0.
  void global_response_norm(bool backward) const {
    const auto norm = [&](int c) { return sqrtf(sums[c].weighted); };
    const float divisor = team.sum(norm) / team.width + epsilon;
    const auto response = [&](int c) { return norm(c) / divisor; };
    if (!backward) return team.for_each([&](int c) { write(c, 0, 1 + scale[c] * response(c), shift[c], 0); });
    const auto dresponse = [&](int c) { return scale[c] * gradient_sums[c].weighted; };
    const float mean = team.sum([&](int c) { return dresponse(c) * response(c); }) / team.width;
    team.for_each([&](int c) {
      // A norm has no derivative at 0. There its subgradient is taken to be 0, as in PyTorch.
      const float dnorm = (dresponse(c) - mean) / divisor;
      write(c, 0, norm(c) == 0 ? 0 : dnorm / norm(c), 0, 1 + scale[c] * response(c));
      scale_parts[c] = gradient_sums[c].weighted * response(c), shift_parts[c] = gradient_sums[c].plain;
    });
  }
};
