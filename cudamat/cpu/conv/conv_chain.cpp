// Runs a chain of convolutions a few lines at a time, so that the results between them stay in the L2 cache.
//
// Lines are numbered through the whole batch. A thread walks down a range of the last stage's lines. For each earlier
// stage it holds a sliding window of lines, so only the lines at the start of its range are computed twice.
#include <algorithm>
#include <utility>

#include "common/parallel.hpp"
#include "conv/packed_conv.hpp"

namespace {

constexpr i64 STEP_PIXELS = 112;    // A step has about this many of the last stage's pixels, to repay loading filters.
constexpr i64 MIN_TASK_LINES = 28;  // A thread gets several tasks, which others can steal, only if they are this long.
constexpr i64 MAX_TASKS_PER_THREAD = 4, LINE_FLOATS = 16;

struct Lines {
  i64 first = 0, last = 0;
};

i64 line_size(const Images& images) { return i64(images.width) * images.channels; }

i64 window_span(const Window& window) { return i64(window.height - 1) * window.dilation_y + 1; }

// Returns the lines of the source that some lines of one image of the result read.
Lines source_lines(const packed::Stage& stage, Lines lines) {
  const i64 image = lines.first / stage.y.height;
  const auto top_of = [&](i64 line) { return (line % stage.y.height) * stage.window.stride_y - stage.window.pad_y; };
  const auto within = [&](i64 row) { return image * stage.x.height + std::clamp<i64>(row, 0, stage.x.height); };
  return {within(top_of(lines.first)), within(top_of(lines.last - 1) + window_span(stage.window))};
}

struct Chain {
  const std::vector<packed::Stage> stages;
  const i64 step_lines = ceil_div<i64>(STEP_PIXELS, stages.back().y.width);
  std::vector<packed::PixelRange> compute;
  std::vector<i64> offsets;  // where each stage's window starts in a thread's scratch memory
  i64 scratch_size = 0;

  explicit Chain(const std::vector<packed::Stage>& stages) : stages(stages), offsets(stages.size()) {
    for (const packed::Stage& stage : stages) compute.push_back(packed::pixel_range(stage));
    for (i64 i = stages.size() - 1, lines = step_lines; i > 0; --i) {
      const packed::Stage& reader = stages[i];
      lines = smaller<i64>((lines - 1) * reader.window.stride_y + window_span(reader.window), reader.x.height);
      offsets[i - 1] = scratch_size;
      scratch_size += ceil_div(lines * line_size(reader.x), LINE_FLOATS) * LINE_FLOATS;
    }
  }

  // Makes the `wanted` lines of a stage's result available, and returns where line 0 would be. `held` has the lines in
  // each stage's window, which only ever move down.
  const float* produce(size_t number, Lines wanted, float* windows, std::vector<Lines>& held) const {
    const packed::Stage& stage = stages[number];
    float* y = stage.y.data;
    Lines missing = wanted;
    if (number + 1 < stages.size()) {
      float* window = windows + offsets[number];
      const i64 size = line_size(stage.y);
      if (const Lines old = std::exchange(held[number], wanted); old.last > wanted.first) {
        memmove(window, window + (wanted.first - old.first) * size, (old.last - wanted.first) * size * sizeof(float));
        missing.first = old.last;
      }
      y = window - wanted.first * size;
    }
    if (missing.first < missing.last) {
      const float* x = number ? produce(number - 1, source_lines(stage, missing), windows, held) : stage.x.data;
      compute[number](x, y, missing.first * stage.y.width, missing.last * stage.y.width);
    }
    return y;
  }

  // Computes some lines of the last stage, in steps that each lie within one image.
  void run(Lines lines) const {
    float* windows = scratch(scratch_size);
    std::vector<Lines> held(stages.size());
    for (i64 first = lines.first, height = stages.back().y.height; first < lines.last;) {
      const i64 left = smaller(lines.last - first, height - first % height);
      const i64 last = first + ceil_div(left, ceil_div(left, step_lines));
      produce(stages.size() - 1, {first, last}, windows, held);
      first = last;
    }
  }
};

}  // namespace

packed::Job packed::chain(const std::vector<Stage>& stages) {
  return [chain = Chain(stages), lines = i64(stages.back().y.count) * stages.back().y.height] {
    const i64 rounds = std::clamp<i64>(lines / (MIN_TASK_LINES * thread_count), 1, MAX_TASKS_PER_THREAD);
    const i64 tasks = smaller(rounds * thread_count, lines);
    parallel_tasks(tasks, WORK_PER_THREAD,
                   [&](i64 task) { chain.run({lines * task / tasks, lines * (task + 1) / tasks}); });
  };
}
