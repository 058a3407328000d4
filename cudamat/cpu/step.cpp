// The loops around arithmetic that the GPU shares: batches, losses and updates.
#include "step.hpp"

namespace {

struct OneThread {
  static constexpr int size = 1, rank = 0;
  static float sum(float value) { return value; }
  static float max(float value) { return value; }
  static int min(int value) { return value; }
};

template <class Stored>
void cut_case(const Stored* row, const cpu::Rows& rows, Cropping how, Crop crop, bool flat, float* __restrict__ out) {
  const i64 step = flat ? 1 : how.channels;
  for (int channel = 0; channel < how.channels; ++channel)
    for (int y = 0; y < how.height; ++y) {
      float* line = out + (flat ? (i64(channel) * how.height + y) * how.width : i64(y) * how.width * step + channel);
      for (int x = 0; x < how.width; ++x) {
        const int source = crop.source(how, channel, y, x), statistic = rows.per_channel ? channel : source;
        if (crop.is_padding(how, y, x)) line[x * step] = 0;
        else if (rows.mean) line[x * step] = (row[source] - rows.mean[statistic]) / rows.deviation[statistic];
        else line[x * step] = row[source];
      }
    }
}

template <int METHOD> void update_span(const Rule rule, const Pace pace, const cpu::Parameters& state, Span span) {
  const float* __restrict__ gradients = state.gradients + span.start;
  float *__restrict__ weights = state.weights + span.start, *__restrict__ velocities = state.velocities + span.start;
  for (i64 i = 0; i < span.length; ++i) {
    float unused = 0;
    update(METHOD, rule, pace, gradients[i], weights[i], velocities[i],
           METHOD == SGD ? unused : state.histories[span.start + i]);
  }
  if (!bounds_norm(rule, pace)) return;
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (i64 i = 0; i < span.length; ++i) squares += weights[i] * weights[i];
  if (const float factor = norm_factor(rule, squares); factor != 1)
    for (i64 i = 0; i < span.length; ++i) weights[i] *= factor;
}

}  // namespace

void cpu::gather_batch(Rows rows, const int* order, Cropping how, u64 key, u64 step, const Output& out) {
  const i64 stored_size = i64(how.channels) * how.stored_height * how.stored_width;
  const bool flat = out.height * out.width == 1;
  parallel_for(out.count, out.case_size(), [&](i64 first, i64 last) {
    for (i64 position = first; position < last; ++position) {
      const Crop crop(how, key, step, position);
      const i64 start = order[position] * stored_size;
      if (rows.are_bytes)
        cut_case(static_cast<const u8*>(rows.data) + start, rows, how, crop, flat, out.at(position, 0, 0));
      else cut_case(static_cast<const float*>(rows.data) + start, rows, how, crop, flat, out.at(position, 0, 0));
      out.finish(position * out.case_size(), out.case_size());
    }
  });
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
          how, OneThread{}, [&](int unit) { return x.data[offset(unit)]; },
          targets ? targets + row * (how.labelled ? 1 : how.units) : nullptr, emit,
          totals ? totals + 2 * row : nullptr);
    }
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
      else if (rule.method == ADAM) update_span<ADAM>(rule, pace, state, *span);
      else update_span<RMSPROP>(rule, pace, state, *span);
    }
  });
}
