// The loops around arithmetic that the GPU shares: batches, losses and updates.
#include "common/step.hpp"

namespace {

// One channel of line `y` of a crop, to every `step`-th float of `line`.
template <class Stored>
void cut_line(const Stored* row, const cpu::Rows& rows, Cropping how, Crop crop, int channel, float noise, int y,
              i64 step, float* __restrict__ line) {
  int left = 0, right = how.width;
  for (; left < right && crop.is_padding(how, y, left); ++left) line[left * step] = 0;
  for (; left < right && crop.is_padding(how, y, right - 1); --right) line[(right - 1) * step] = 0;
  const i64 origin = crop.source(how, channel, y, 0), direction = crop.mirrored ? -1 : 1;
  const auto fill = [&](auto value_at) {
    for (i64 x = left; x < right; ++x) line[x * step] = value_at(origin + direction * x);
  };
  if (!rows.mean) fill([&](i64 at) { return row[at]; });
  else if (!rows.per_channel) fill([&](i64 at) { return (row[at] - rows.mean[at]) / rows.deviation[at]; });
  else fill([&](i64 at) { return (row[at] - rows.mean[channel]) / rows.deviation[channel]; });
  if (noise)
    for (i64 x = left; x < right; ++x) line[x * step] += noise;
}

template <int METHOD, bool HAS_PULLS = false>
void update_span(const Rule rule, const Pace pace, const cpu::Parameters& state, Span span) {
  if (!HAS_PULLS && state.pulls) return update_span<METHOD, true>(rule, pace, state, span);
  const float* __restrict__ gradients = state.gradients + span.start;
  float *__restrict__ weights = state.weights + span.start, *__restrict__ velocities = state.velocities + span.start;
  const float* __restrict__ pulls = HAS_PULLS ? state.pulls + span.start : nullptr;
  float* __restrict__ histories = METHOD == SGD ? nullptr : state.histories + span.start;
  const auto update_all = [&](const Rule rule, const Pace pace) {
    for (i64 i = 0; i < span.length; ++i) {
      float weight = weights[i], velocity = velocities[i], history = METHOD == SGD ? 0 : histories[i];
      update(METHOD, rule, pace, gradients[i], HAS_PULLS ? pulls + i : nullptr, weight, velocity, history);
      weights[i] = weight, velocities[i] = velocity;
      if (METHOD != SGD) histories[i] = history;
    }
  };
  // GCC vectorises the loop only if it has no branches, so the usual settings become constants.
  Rule usual_rule = rule;
  Pace usual_pace = pace;
  usual_rule.gradient_clip = 0, usual_pace.started = 1;
  if (!pace.started || rule.gradient_clip > 0) update_all(rule, pace);
  else update_all(usual_rule, usual_pace);
  if (!bounds_norm(rule, pace)) return;
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (i64 i = 0; i < span.length; ++i) squares += double(weights[i]) * weights[i];
  const auto scale_by = [&](auto factor) {
    for (i64 i = 0; i < span.length; ++i) weights[i] *= factor;
  };
  if (const double factor = norm_factor(rule, squares); factor != 1)
    is_in_safe_range(factor) ? scale_by(float(factor)) : scale_by(factor);
}

}  // namespace

void cpu::gather_batch(Rows rows, const int* order, Cropping how, u64 key, u64 step, int first_case,
                       const Output& out) {
  const i64 stored_size = i64(how.channels) * how.stored_height * how.stored_width;
  const bool flat = out.height * out.width == 1;
  const i64 line_size = i64(how.width) * how.channels;
  parallel_for(i64(out.count) * how.height, line_size, [&](i64 first, i64 last) {
    std::vector<float> noise(larger(rows.noisy_colours, 1));
    for (i64 position = first / how.height; position * how.height < last; ++position) {
      const Crop crop(how, key, step, first_case + position);
      std::fill(noise.begin(), noise.end(), 0);
      draw_colour_noise(rows.noisy_colours, key, step, first_case + position, [&](int k, float z) {
        for (int colour = 0; colour < rows.noisy_colours; ++colour)
          noise[colour] += rows.noise[colour * rows.noisy_colours + k] * z;
      });
      const i64 start = order[position] * stored_size, own = position * out.case_size();
      const i64 top = larger(first - position * how.height, 0ll);
      const i64 bottom = smaller<i64>(last - position * how.height, how.height);
      const auto flat_line = [&](i64 channel, i64 y) { return own + (channel * how.height + y) * how.width; };
      const auto cut = [&](const auto* row) {
        for (i64 y = top; y < bottom; ++y)
          for (int channel = 0; channel < how.channels; ++channel) {
            float* line = out.data + (flat ? flat_line(channel, y) : own + y * line_size + channel);
            cut_line(row, rows, how, crop, channel, noise[channel % noise.size()], y, flat ? 1 : how.channels, line);
          }
      };
      if (rows.are_bytes) cut(static_cast<const u8*>(rows.data) + start);
      else cut(static_cast<const float*>(rows.data) + start);
      if (!flat || bottom - top == how.height) out.finish(own + top * line_size, (bottom - top) * line_size);
      else for (int c = 0; c < how.channels; ++c) out.finish(flat_line(c, top), (bottom - top) * how.width);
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

void cpu::gradient_squares(const Span* spans, i64 count, const float* gradients, double* squares) {
  parallel_for(count, 4096, [&](i64 first, i64 last) {
    for (i64 i = first; i < last; ++i) squares[spans[i].tensor] = squares_of(gradients, spans[i]);
  });
}

void cpu::box_targets(const float* boxes, int count, const int* order, Cropping how, u64 key, u64 step,
                      int first_case, FieldsOfView fields, Images out) {
  const int positions = fields.rows * fields.columns;
  for (int slot = 0; slot < out.count; ++slot) {
    const Crop crop(how, key, step, first_case + slot);
    for (int position = 0; position < positions; ++position)
      fields.aim(boxes + i64(order[slot]) * 4 * count, count, how, crop, position, out.at(slot, 0, 0));
  }
}

void cpu::score(Images x, const float* targets, float* y, float* gradient, double* totals, Scoring how) {
  const int pixels = x.height * x.width;
  parallel_for(x.count, 20 * x.case_size(), [&](i64 first, i64 last) {
    for (i64 row = first; row < last; ++row) {
      const auto offset = [&](int unit) { return row * how.units + unit % pixels * x.channels + unit / pixels; };
      const auto emit = [&](int unit, float output, float dx) {
        if (y) y[offset(unit)] = output;
        if (gradient) gradient[offset(unit)] = dx;
      };
      score_case(
          how, [&](int unit) { return x.data[offset(unit)]; },
          targets ? targets + row * (how.labelled ? 1 : how.units) : nullptr, emit,
          totals ? totals + TOTALS * row : nullptr);
    }
  });
}

void cpu::lbfgs_direction(Lbfgs lbfgs, const Rule* rule, const Pace* pace) {
  std::vector<double> alphas(lbfgs.capacity);
  lbfgs.find_direction(*rule, *pace, alphas.data());
}

void cpu::pull_together(SharedPrior prior) {
  parallel_for(prior.groups * prior.lines, 20, [&](i64 first, i64 last) {
    for (i64 task = first; task < last; ++task) prior.pull(task);
  });
}

void cpu::update_weights(const Span* spans, i64 count, const Rule* rules, const Pace* paces, Parameters state,
                         bool looking_ahead) {
  parallel_for(count, 1024, [&](i64 first, i64 last) {
    [[maybe_unused]] const FlushTinyNumbers flushing{};  // an idle unit's velocity decays that far
    for (const Span* span = spans + first; span < spans + last; ++span) {
      const Rule& rule = rules[span->tensor];
      const Pace& pace = paces[span->tensor];
      if (looking_ahead)
        for (i64 i = span->start; i < span->start + span->length; ++i)
          look_ahead(pace, state.weights[i], state.velocities[i]);
      else if (rule.method == SGD) update_span<SGD>(rule, pace, state, *span);
      else if (rule.method == ADAGRAD) update_span<ADAGRAD>(rule, pace, state, *span);
      else if (rule.method == LBFGS) update_span<LBFGS>(rule, pace, state, *span);
      else if (rule.method == ADAM) update_span<ADAM>(rule, pace, state, *span);
      else update_span<RMSPROP>(rule, pace, state, *span);
    }
  });
}
