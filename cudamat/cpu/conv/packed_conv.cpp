// Convolution from packed filters. A thread multiplies a block of pixels by one panel after another, each in passes of
// several steps. While the block's regions run one pass, they prefetch the next.
#include "conv/packed_conv.hpp"

#include <stdexcept>

#include "conv/depthwise.hpp"
#include "conv/direct_conv.hpp"
#include "conv/filter_panels.hpp"
#include "conv/regions.hpp"
#include "conv/winograd.hpp"

namespace {

// Two passes and a block's part of the source stay in the L2 cache. A smaller block would wait for its filters.
constexpr i64 PASS_FLOATS = 20 << 10, BLOCK_FLOATS = 1 << 17, MIN_BLOCK_PIXELS = 96, MAX_BLOCK_PIXELS = 288;

Images filters_of(const packed::Stage& stage) {
  return {const_cast<float*>(stage.packed), stage.y.channels, stage.window.height, stage.window.width,
          stage.x.channels / stage.groups};
}

// Returns the shape of the filters as they are packed.
Images as_packed(Images filters, int method) {
  if (method == packed::WINOGRAD) filters.height = filters.width = winograd::SIDE;
  return filters;
}

// A range of a block's pixels, and a range of its runs.
struct Region {
  i64 first_pixel, pixels, first_run, runs;
};

struct Block {
  Table pixels;
  std::vector<Run> runs;
  std::vector<Region> regions;
  i64 tile_steps = 0;  // for one panel
};

struct PrefetchRange {
  const float* start;
  i64 size;
};

struct Convolution {
  Images source, filters;
  Output out;
  Window window;
  const float* gate;
  TileEpilogue epilogue = TileEpilogue::take_from(out);
  std::vector<Band> down =
      bands_along({window.height, window.stride_y, window.pad_y, window.dilation_y}, source.height, out.height, false);
  std::vector<Band> across =
      bands_along({window.width, window.stride_x, window.pad_x, window.dilation_x}, source.width, out.width, false);
  std::vector<Panel> panels;

  explicit Convolution(const packed::Stage& stage)
      : source(stage.x),
        filters(filters_of(stage)),
        out(stage.y),
        window(stage.window),
        gate(stage.gate),
        panels(panels_of(filters, stage.groups)) {}

  i64 block_pixels() const { return std::clamp(BLOCK_FLOATS / source.channels, MIN_BLOCK_PIXELS, MAX_BLOCK_PIXELS); }

  // Writes the offsets of a region's pixels within [first, last), and returns their end.
  Offsets* list_pixels(const Band& y, const Band& x, i64 first, i64 last, Offsets* pixels) const {
    const i64 source_channels = source.channels, channels = out.channels;
    for (i64 image = first / out.width / out.height; image * out.height * out.width < last; ++image) {
      const i64 top = image * out.height;
      for (auto row = y.from(first / out.width - top), end = y.from(ceil_div<i64>(last, out.width) - top); row != end;
           ++row) {
        const i64 line = (top + row->other) * out.width, source_line = (image * source.height + row->a) * source.width;
        pixels = std::transform(x.from(first - line), x.from(last - line), pixels, [=](Offsets column) {
          return Offsets{(source_line + column.a) * source_channels, (line + column.other) * channels};
        });
      }
    }
    return pixels;
  }

  // Taps that are consecutive in both the source and the panel are merged into one run.
  void list_runs(const Band& y, const Band& x, std::vector<Run>& runs) const {
    const size_t known = runs.size();
    for (const Offsets& row : y.taps)
      for (const Offsets& column : x.taps) {
        const Run run{(row.a * source.width + column.a) * source.channels,
                      (row.other * window.width + column.other) * filters.channels, filters.channels};
        Run* before = runs.size() > known ? &runs.back() : nullptr;
        if (before && before->a + before->length == run.a && before->step + before->length == run.step)
          before->length += run.length;
        else runs.push_back(run);
      }
  }

  Block block_of(i64 first, i64 last) const {
    Block block;
    block.pixels.resize(last - first);
    i64 listed = 0;
    for (const Band& y : down)
      for (const Band& x : across) {
        const i64 first_pixel = listed, first_run = block.runs.size();
        listed = list_pixels(y, x, first, last, block.pixels.data() + listed) - block.pixels.data();
        const i64 pixels = listed - first_pixel;
        if (!pixels) continue;
        list_runs(y, x, block.runs);
        block.regions.push_back({first_pixel, pixels, first_run, i64(block.runs.size()) - first_run});
        block.tile_steps += ceil_div<i64>(pixels, TILE_ROWS) * y.taps.size() * x.taps.size() * filters.channels;
      }
    return block;
  }

  // The last pass prefetches `afterwards` or, if that is empty, the start of the next panel.
  void multiply(const float* x, float* y, const Block& block, const Panel& panel, PrefetchRange afterwards) const {
    const i64 depth = filters.sample_size(), width = panel.kernel->width;
    // Every panel has the same passes, so that equal filters give equal sums.
    const i64 passes = ceil_div(depth * panels[0].kernel->width, PASS_FLOATS);
    PanelGemm gemm{};
    gemm.a = x + panel.channel, gemm.b = filters.data + panel.start;
    gemm.c = y, gemm.column = panel.column, gemm.columns = panel.columns, gemm.epilogue = epilogue;
    for (i64 pass = 0; pass < passes; ++pass) {
      gemm.first_step = depth * pass / passes, gemm.last_step = depth * (pass + 1) / passes;
      gemm.adds_to_c = pass > 0, gemm.is_last = pass == passes - 1;
      const i64 steps = gemm.last_step - gemm.first_step;
      const PrefetchRange next_pass{gemm.b + gemm.last_step * width, steps * width};
      const PrefetchRange upcoming = gemm.is_last && afterwards.size ? afterwards : next_pass;
      gemm.upcoming = upcoming.start;
      gemm.prefetch_stride = prefetch_stride_for(upcoming.size, block.tile_steps / passes, width);
      for (const Region& region : block.regions) {
        gemm.rows = block.pixels.data() + region.first_pixel, gemm.row_count = region.pixels;
        gemm.runs = block.runs.data() + region.first_run, gemm.run_count = region.runs;
        panel.kernel->multiply(gemm);
      }
    }
  }

  // Copies the pixels [first, last) of the source through the gate. Returns where pixel 0 would be.
  const float* gated(const float* x, i64 first, i64 last) const {
    const i64 channels = source.channels, image_pixels = i64(source.height) * source.width;
    float* copy = scratch<Convolution>((last - first) * channels) - first * channels;
    const auto multiply = [=, gate = gate](auto lanes) {
      constexpr int LANES = lanes();
      for (i64 pixel = first, image = first / image_pixels; pixel < last; ++pixel) {
        image += pixel == (image + 1) * image_pixels;
        for_each_vector<LANES>(0, channels, [&](i64 channel) {
          const i64 at = pixel * channels + channel;
          *vector_at<LANES>(copy + at) =
              *vector_at<LANES>(x + at) * *vector_at<LANES>(gate + image * channels + channel);
        });
      }
    };
    with_vectors(multiply, channels);
    return copy;
  }

  // Computes pixels [first, last) for the panels from `first_panel` to `last_panel` inclusive. `x` and `y` take the
  // place of the operands' own data.
  void compute(const float* x, float* y, i64 first, i64 last, const Panel* first_panel, const Panel* last_panel) const {
    [[maybe_unused]] const FlushDenormals flushing{};  // A dead channel's filters may have decayed to denormals.
    const Block block = block_of(first, last);
    const i64 columns = last_panel->column + last_panel->columns - first_panel->column;
    const bool can_prefetch_block =
        x == source.data && columns == out.channels && source.pixels() == out.pixels() && last < out.pixels();
    const PrefetchRange next_block{x + last * source.channels, (last - first) * source.channels};
    if (gate) x = gated(x, first, last);
    for (const Panel* panel = first_panel; panel <= last_panel; ++panel)
      multiply(x, y, block, *panel, panel == last_panel && can_prefetch_block ? next_block : PrefetchRange{});
    finish_tile(out.moved_to(y), out.channels, first, last - first, first_panel->column, columns);
  }

  void run() const {
    for_each_block(out.pixels(), block_pixels(), panels, filters.sample_size(), window.height * window.width,
                   [&](auto... block) { compute(source.data, out.data, block...); });
  }
};

}  // namespace

i64 packed::size(Images filters, int groups, int method) {
  const i64 per_group = filters.count / groups, vector = method == DEPTHWISE ? 1 : widest_vector_for(per_group);
  return groups * ceil_div(per_group, vector) * vector * as_packed(filters, method).sample_size();
}

void packed::pack(Images filters, int groups, int method, float* packed) {
  const i64 depth = as_packed(filters, method).sample_size();
  if (method == DEPTHWISE) return transpose(filters.data, depth, packed, groups, groups, depth);
  const std::vector<Panel> panels = panels_of(as_packed(filters, method), groups);
  parallel_for(panels.size(), 4 * depth * panels[0].columns, [&](i64 first, i64 last) {
    for (i64 i = first; i < last; ++i) {
      const Panel& panel = panels[i];
      const i64 width = panel.kernel->width, lanes = panel.kernel->lanes, last_columns = smaller(panel.columns, lanes);
      float* from = filters.at(panel.column, 0, 0);
      if (method == WINOGRAD) {
        from = scratch(panel.columns * depth);
        for (i64 j = 0; j < panel.columns; ++j)
          winograd::transform_filter(filters.at(panel.column + j, 0, 0), filters.channels, from + j * depth);
      }
      float* to = packed + panel.start;
      if (panel.columns < lanes) std::fill_n(to, depth * width, 0.f);
      transpose(from, depth, to, width, width - lanes, depth);
      transpose(from + (panel.columns - last_columns) * depth, depth, to + width - lanes, width, last_columns, depth);
    }
  });
}

packed::Job packed::job(const Stage& stage) {
  if (stage.method == DEPTHWISE) return depthwise::job(stage);
  if (stage.method == WINOGRAD) return winograd::job(stage);
  return [conv = Convolution(stage)] { conv.run(); };
}

packed::PixelRange packed::pixel_range(const Stage& stage) {
  if (stage.method == WINOGRAD) throw std::invalid_argument("A chain cannot hold a Winograd convolution.");
  if (stage.method == DEPTHWISE) return depthwise::pixel_range(stage);
  return [conv = Convolution(stage)](const float* x, float* y, i64 first, i64 last) {
    const i64 count = last - first, blocks = ceil_div(count, conv.block_pixels());
    const auto in_blocks = [&](i64, i64) {
      for (i64 i = 0; i < blocks; ++i)
        conv.compute(x, y, first + count * i / blocks, first + count * (i + 1) / blocks, &conv.panels.front(),
                     &conv.panels.back());
    };
    if (!run_range(in_blocks, 0, 1)) throw std::bad_alloc();
  };
}
