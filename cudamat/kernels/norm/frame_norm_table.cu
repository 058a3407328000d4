// Turns the sums of frame_norm.h into its table, with a row of threads for each of GROUPS groups of each frame. Other
// constants: KIND, BACKWARD, EPSILON, FRAME_PIXELS, In and those of rows.cuh. The epilogue must be plain.
#include "common/epilogue.cuh"
#include "common/rows.cuh"
#include "norm/frame_norm.h"

struct RowTeam {
  static constexpr int width = OUT_CHANNELS / GROUPS;
  Row row;
  const In* x;
  int first;

  float input(i64 pixel, int channel) const { return widen(x[pixel * OUT_PITCH + channel]); }

  template <class Term> float sum(Term term) const {
    float total = 0;
#pragma unroll 4
    for (int i = row.lane; i < width; i += ROW_THREADS) total += term(first + i);
    return Row::reduce(total, [](float a, float b) { return a + b; });
  }

  template <class Visit> void for_each(Visit visit) const {
    if (row.exists)
      for (int i = row.lane; i < width; i += ROW_THREADS) visit(first + i);
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void frame_norm_table(const In* x, const ChannelTotals* sums,
                                                                       const ChannelTotals* gradient_sums,
                                                                       const float* scale, const float* shift,
                                                                       float* scale_parts, float* shift_parts,
                                                                       const Epilogue epilogue) {
  grid_dependency_wait();
  const Row row;
  const i64 at = i64(row.number / GROUPS) * OUT_PITCH, gradient_at = BACKWARD ? at : 0;
  const RowTeam team = {row, x + at * FRAME_PIXELS, int(row.number % GROUPS) * RowTeam::width};
  const FrameGroup<RowTeam> group = {team,
                                     OUT_PITCH,
                                     FRAME_PIXELS,
                                     EPSILON,
                                     sums + at,
                                     gradient_sums + gradient_at,
                                     scale,
                                     shift,
                                     epilogue.out + at * ROWS_OF_TABLE,
                                     scale_parts + gradient_at,
                                     shift_parts + gradient_at};
  group.tabulate(KIND, BACKWARD);
  if (row.exists && row.lane == 0 && team.first == 0) group.clear_padding(OUT_CHANNELS, BACKWARD);
}
