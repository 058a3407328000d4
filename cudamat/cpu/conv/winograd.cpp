// Winograd's convolution F(2x2, 3x3), which takes 16 multiplications for a tile of 2x2 pixels instead of 36. Its
// transforms only add, subtract and halve, so it is about as accurate as the direct sum. Larger tiles are not.
//
// A thread transforms the source of a block of tiles. Then, for each panel, it runs a GEMM for each of the 16 points,
// and transforms their sums back while they are in the cache.
#include "conv/winograd.hpp"

#include <algorithm>

#include "conv/direct_conv.hpp"
#include "conv/filter_panels.hpp"

namespace {

using winograd::SIDE;
constexpr int POINTS = SIDE * SIDE;
constexpr i64 BLOCK_TILES = 66;  // Each block reads all of the filters.

// Returns the distance between the matrices of two points. An odd number of cache lines avoids cache conflicts.
i64 point_pitch(i64 size) { return (ceil_div<i64>(size, LINE_FLOATS) | 1) * LINE_FLOATS; }

// A tile's first pixel in the result.
struct Corner {
  i64 image, y, x;
};

struct Winograd {
  packed::Stage stage;
  TileEpilogue epilogue = TileEpilogue::take_from(stage.y);
  const i64 channels = stage.x.channels, down = ceil_div(stage.y.height, 2), across = ceil_div(stage.y.width, 2);
  const std::vector<float> zeros = std::vector<float>(channels);

  template <int LANES> INLINED void transform_source(Corner corner, float* points, i64 pitch) const {
    const float* pixels[SIDE][SIDE];
    for (int i = 0; i < SIDE; ++i)
      for (int j = 0; j < SIDE; ++j) {
        const i64 y = corner.y + i - stage.window.pad_y, x = corner.x + j - stage.window.pad_x;
        const bool is_inside = u64(y) < u64(stage.x.height) && u64(x) < u64(stage.x.width);
        pixels[i][j] = is_inside ? stage.x.at(corner.image, y, x) : zeros.data();
      }
    for_each_vector<LANES>(0, channels, [&](i64 channel) {
      typename Floats<LANES>::Vector rows[SIDE][SIDE];
      UNROLLED
      for (int i = 0; i < SIDE; ++i) {
        const auto d = [&](int j) { return pixels[i][j] + channel; };
        rows[i][0] = *vector_at<LANES>(d(0)) - *vector_at<LANES>(d(2));
        rows[i][1] = *vector_at<LANES>(d(1)) + *vector_at<LANES>(d(2));
        rows[i][2] = *vector_at<LANES>(d(2)) - *vector_at<LANES>(d(1));
        rows[i][3] = *vector_at<LANES>(d(1)) - *vector_at<LANES>(d(3));
      }
      UNROLLED
      for (int j = 0; j < SIDE; ++j) {
        const auto point = [&](int i) { return points + (i * SIDE + j) * pitch + channel; };
        *vector_at<LANES>(point(0)) = rows[0][j] - rows[2][j];
        *vector_at<LANES>(point(1)) = rows[1][j] + rows[2][j];
        *vector_at<LANES>(point(2)) = rows[2][j] - rows[1][j];
        *vector_at<LANES>(point(3)) = rows[1][j] - rows[3][j];
      }
    });
  }

  template <int LANES> INLINED void transform_sums(Corner corner, const float* points, i64 pitch, Panel panel) const {
    const Output& out = stage.y;
    i64 starts[4];
    for (int i = 0; i < 4; ++i) {
      const i64 y = smaller<i64>(corner.y + i / 2, out.height - 1), x = smaller<i64>(corner.x + i % 2, out.width - 1);
      starts[i] = out.at(corner.image, y, x) - out.data;
    }
    for_each_vector<LANES>(0, panel.columns, [&](i64 column) {
      typename Floats<LANES>::Vector rows[SIDE][2], sums[4][1];
      UNROLLED
      for (int i = 0; i < SIDE; ++i) {
        const auto m = [&](int j) { return points + (i * SIDE + j) * pitch + column; };
        rows[i][0] = *vector_at<LANES>(m(0)) + *vector_at<LANES>(m(1)) + *vector_at<LANES>(m(2));
        rows[i][1] = *vector_at<LANES>(m(1)) - *vector_at<LANES>(m(2)) - *vector_at<LANES>(m(3));
      }
      UNROLLED
      for (int j = 0; j < 2; ++j)
        sums[j][0] = rows[0][j] + rows[1][j] + rows[2][j], sums[2 + j][0] = rows[1][j] - rows[2][j] - rows[3][j];
      epilogue.apply<LANES>(sums, [&](int i) { return starts[i]; }, {panel.column + column});
      // A pixel past an edge lands on one before it, which then overwrites it.
      UNROLLED
      for (int i = 3; i >= 0; --i) *vector_at<LANES>(out.data + starts[i] + panel.column + column) = sums[i][0];
    });
  }

  // Writes each point's sums, while it prefetches the next point's filters.
  void multiply(const float* points, i64 pitch, i64 tiles, const Panel& panel, float* sums, i64 sums_pitch) const {
    const i64 width = panel.kernel->width, size = channels * width;
    Offsets rows[BLOCK_TILES];
    for (i64 i = 0; i < tiles; ++i) rows[i] = {i * channels, i * width};
    const Run run{0, 0, channels};
    PanelGemm gemm{};
    gemm.rows = rows, gemm.row_count = tiles, gemm.runs = &run, gemm.run_count = 1;
    gemm.last_step = channels, gemm.columns = panel.columns;
    gemm.prefetch_stride = prefetch_stride_for(size, ceil_div<i64>(tiles, TILE_ROWS) * channels, width);
    for (int point = 0; point < POINTS; ++point) {
      gemm.a = points + point * pitch, gemm.b = stage.packed + panel.start + point * size;
      gemm.c = sums + point * sums_pitch, gemm.upcoming = gemm.b + size;
      panel.kernel->multiply(gemm);
    }
  }

  void compute(i64 first, i64 last, const Panel* first_panel, const Panel* last_panel) const {
    [[maybe_unused]] const FlushDenormals flushing{};
    const Output& out = stage.y;
    const i64 tiles = last - first, pitch = point_pitch(tiles * channels);
    const i64 sums_pitch = point_pitch(tiles * WIDEST_PANEL);
    float *points = scratch(POINTS * (pitch + sums_pitch)), *sums = points + POINTS * pitch;
    Corner corners[BLOCK_TILES];
    for (i64 i = 0, tile = first; i < tiles; ++i, ++tile)
      corners[i] = {tile / across / down, tile / across % down * 2, tile % across * 2};

    const auto transform_sources = [&](auto lanes) {
      for (i64 i = 0; i < tiles; ++i) transform_source<lanes()>(corners[i], points + i * channels, pitch);
    };
    with_vectors(transform_sources, channels);
    for (const Panel* panel = first_panel; panel <= last_panel; ++panel) {
      multiply(points, pitch, tiles, *panel, sums, sums_pitch);
      const auto transform_all_sums = [&](auto lanes) {
        for (i64 i = 0; i < tiles; ++i)
          transform_sums<lanes()>(corners[i], sums + i * panel->kernel->width, sums_pitch, *panel);
      };
      with_vectors(transform_all_sums, panel->columns);
    }

    const i64 columns = last_panel->column + last_panel->columns - first_panel->column;
    for (i64 i = 0, count; i < tiles; i += count) {
      const auto [image, top, left] = corners[i];
      count = smaller(tiles - i, across - left / 2);
      for (i64 y = top; y < smaller<i64>(top + 2, out.height); ++y)
        finish_tile(out, out.channels, (image * out.height + y) * out.width + left,
                    smaller(2 * count, out.width - left), first_panel->column, columns);
    }
  }
};

}  // namespace

void winograd::transform_filter(const float* filter, i64 channels, float* transformed) {
  constexpr double G[SIDE][3] = {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  UNROLLED
  for (int point = 0; point < POINTS; ++point)
    for (i64 channel = 0; channel < channels; ++channel) {
      double sum = 0;
      UNROLLED
      for (int tap = 0; tap < 9; ++tap)
        if (const double factor = G[point / SIDE][tap / 3] * G[point % SIDE][tap % 3])
          sum += factor * filter[tap * channels + channel];
      transformed[point * channels + channel] = sum;
    }
}

packed::Job winograd::job(const packed::Stage& stage) {
  const std::vector<Panel> panels = panels_of({nullptr, stage.y.channels, SIDE, SIDE, stage.x.channels}, 1);
  return [conv = Winograd{stage}, panels] {
    for_each_block(conv.stage.y.count * conv.down * conv.across, BLOCK_TILES, panels, POINTS * conv.channels, 1,
                   [&](auto... block) { conv.compute(block...); });
  };
}
