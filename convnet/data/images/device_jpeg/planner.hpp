// Plans a pass of the decoding stages over some images: the blocks that each needs, its filters, and its memory.
#pragma once
#include "../resampling.hpp"
#include "jpeg/stages.h"
#include "reader.hpp"

namespace jpeg {

// Describes the result: planes of `width` by `height` bytes for each view. `filter` is one of resampling.hpp.
struct Format {
  int width, height, bands, filter, background;
  bool is_bgr;
};

// Describes a view: the `box` within the rectangle `reach` of the upright image is resized to fill the rectangle `to`.
struct Crop {
  Rectangle reach;
  double box[4];
  Rectangle to;
  bool is_mirrored;
};

// An image is decoded at 1 / `reduction` of its size, which is 1, 2, 4 or 8.
struct Layout {
  int reduction;
  std::vector<Crop> crops;
};

// Hands out aligned parts of a block of device memory, which may have a copy on the host.
struct Arena {
  size_t address, capacity, used = 0;
  u8* on_host = nullptr;

  template <class T> T* take(size_t count) {
    require(count <= (capacity - used) / sizeof(T) && aligned(count * sizeof(T)) <= capacity - used);
    T* start = reinterpret_cast<T*>(address + used);
    return used += aligned(count * sizeof(T)), start;
  }

  template <class T> T* host_copy_of(T* pointer) const {
    return reinterpret_cast<T*>(on_host + (reinterpret_cast<size_t>(pointer) - address));
  }
};

// A tile is right by the round after the tile before it. A file that needs more rounds than this is left to the CPU.
constexpr int MAX_ROUNDS = 6;

// `Memory` is an `Arena`, unless a sanitizer is to see the end of each array.
template <class Memory> class Planner {
 public:
  Pass pass{};
  Failure* failures = nullptr;
  int image_count = 0, view_count = 0;
  int widths[STAGES] = {};  // of each stage's grid

  // The host writes `uploaded`, and only the device uses `workspace`. The pass has up to `max_images` images.
  Planner(Format format, Memory uploaded, Memory workspace, int max_images, int max_views)
      : uploaded(uploaded), format(format), workspace(workspace), max_images(max_images), max_views(max_views) {
    failures = this->uploaded.template take<Failure>(max_images);
    pass.images = images = this->uploaded.template take<Image>(max_images);
    pass.views = views = this->uploaded.template take<View>(max_views);
  }

  // Adds an image whose views go to consecutive rows from `out` on. Returns false if it does not fit, or has a crop
  // that is not inside it.
  bool add(const Stored& stored, const Layout& layout, u8* out) {
    try {
      require(image_count < max_images && !layout.crops.empty() && int(layout.crops.size()) <= max_views - view_count);
      const Image image = image_for(stored, layout);
      std::vector<View> own;
      for (const Crop& crop : layout.crops)
        own.push_back(view_for(image, crop, out + own.size() * format.bands * format.width * format.height));
      *uploaded.host_copy_of(image.failure) = {};
      *uploaded.host_copy_of(images + image_count++) = image;
      for (const View& view : own) *uploaded.host_copy_of(views + view_count++) = view, widen<0>(image, view);
      return true;
    } catch (const Declined&) {
      return false;
    }
  }

  int rounds() const { return smaller(widths[0], MAX_ROUNDS); }
  int height_of(int stage) const { return stage < FIRST_VIEW_STAGE ? image_count : view_count; }

  Memory uploaded;

 private:
  const Format format;
  Memory workspace;
  const int max_images, max_views;
  Image* images;
  View* views;

  template <int STAGE> void widen(const Image& image, const View& view) {
    if constexpr (STAGE < FIRST_VIEW_STAGE) widths[STAGE] = larger(widths[STAGE], StageAt<STAGE>::groups(image));
    else widths[STAGE] = larger(widths[STAGE], StageAt<STAGE>::groups(view));
    if constexpr (STAGE + 1 < STAGES) widen<STAGE + 1>(image, view);
  }

  static bool is_inside(Rectangle part, int width, int height) {
    return smaller(part.left, part.top) >= 0 && smaller(part.width, part.height) > 0 &&
           part.width <= width - part.left && part.height <= height - part.top;
  }

  static Rectangle between(Point a, Point b) {
    return {smaller(a.x, b.x), smaller(a.y, b.y), std::abs(a.x - b.x) + 1, std::abs(a.y - b.y) + 1};
  }

  Image image_for(const Stored& stored, const Layout& layout) {
    const Scan& scan = stored.scan;
    const int reduction = layout.reduction;
    require(scan.bytes && (reduction == 1 || reduction == 2 || reduction == 4 || reduction == 8));
    Image image{};
    image.scan = scan, image.data = reinterpret_cast<const u8*>(stored.address), image.failure = failures + image_count;
    image.width = ceil_div(scan.width, reduction), image.height = ceil_div(scan.height, reduction);
    image.to_gray = format.bands == 1;
    const Point size = scan.orientation < 5 ? Point{image.width, image.height} : Point{image.height, image.width};
    Point first = size, last{};
    for (const Crop& crop : layout.crops) {
      const Rectangle& reach = crop.reach;
      require(is_inside(reach, size.x, size.y));
      first = {smaller(first.x, reach.left), smaller(first.y, reach.top)};
      last = {larger(last.x, reach.left + reach.width - 1), larger(last.y, reach.top + reach.height - 1)};
    }
    image.region = between(first, last);
    image.pixels = workspace.template take<u32>(size_t(image.region.width) * image.region.height);
    const Rectangle needed = between(stored_point(image, first), stored_point(image, last));
    for (int c = 0, slot = 0; c < scan.components; slot += scan.across[c] * scan.down[c], ++c)
      image.planes[c] = plane_for(scan, c, slot, 8 / reduction, needed);
    image.starts = workspace.template take<u32>(scan.spans);
    image.sums = workspace.template take<Sums>(scan.spans);
    image.tile_ends = workspace.template take<u32>(2 * scan.tiles());
    image.tile_sums = workspace.template take<Sums>(scan.tiles());
    image.blocks = workspace.template take<Block>(scan.blocks);
    return image;
  }

  // As in libjpeg-turbo, a subsampled component is reduced less than the image, where that spares it the upsampling.
  Plane plane_for(const Scan& scan, int c, int first_slot, int image_side, Rectangle needed) {
    const int ratio_x = *std::max_element(scan.across, scan.across + MAX_COMPONENTS) / scan.across[c];
    const int ratio_y = *std::max_element(scan.down, scan.down + MAX_COMPONENTS) / scan.down[c];
    const int growth = std::min({ratio_x, ratio_y, 8 / image_side}), side = image_side * growth;
    Plane plane{};
    plane.side = side, plane.first_slot = first_slot;
    plane.width = ceil_div(scan.width * side, 8 * ratio_x), plane.height = ceil_div(scan.height * side, 8 * ratio_y);
    plane.shift_x = ratio_x / growth / 2, plane.shift_y = ratio_y / growth / 2;  // The quotients are 1, 2 or 4.
    const bool is_smooth =
        image_side > 1 && larger(plane.shift_x, plane.shift_y) == 1 && (!plane.shift_x || plane.width > 2);
    plane.smooth_x = is_smooth && plane.shift_x, plane.smooth_y = is_smooth && plane.shift_y;
    const auto block_at = [&](int x, int y, int outward) {
      return Point{clamped((x >> plane.shift_x) + outward * plane.smooth_x, plane.width - 1) / side,
                   clamped((y >> plane.shift_y) + outward * plane.smooth_y, plane.height - 1) / side};
    };
    plane.blocks = between(block_at(needed.left, needed.top, -1),
                           block_at(needed.left + needed.width - 1, needed.top + needed.height - 1, 1));
    plane.samples = workspace.template take<u8>(size_t(plane.blocks.width) * plane.blocks.height * side * side);
    return plane;
  }

  View view_for(const Image& image, const Crop& crop, u8* out) {
    const Rectangle &reach = crop.reach, &region = image.region;
    require(is_inside(crop.to, format.width, format.height));
    View view{};
    view.failure = image.failure, view.pitch = region.width, view.rows = reach.height;
    view.pixels = image.pixels + (reach.top - region.top) * region.width + reach.left - region.left;
    view.narrowed = workspace.template take<u32>(size_t(reach.height) * crop.to.width);
    view.x = filters_for(reach.width, crop.box[0], crop.box[2], crop.to.width);
    view.y = filters_for(reach.height, crop.box[1], crop.box[3], crop.to.height);
    view.out = out, view.width = format.width, view.height = format.height, view.bands = format.bands;
    view.left = crop.to.left, view.top = crop.to.top;
    view.is_mirrored = crop.is_mirrored, view.is_bgr = format.is_bgr, view.background = format.background;
    return view;
  }

  // The host computes the weights, since a GPU's sines and fused multiply-adds would round some of them otherwise.
  Filters filters_for(int size, double start, double end, int count) {
    require(0 <= start && start < end && end <= size);
    const resampling::Axis axis(format.filter, size, start, end, count);
    const int taps = *std::max_element(axis.counts.begin(), axis.counts.end());
    int *table = uploaded.template take<int>(size_t(2 + taps) * count), *row = uploaded.host_copy_of(table);
    row = std::copy(axis.firsts.begin(), axis.firsts.end(), row);
    row = std::copy(axis.counts.begin(), axis.counts.end(), row);
    for (int tap = 0; tap < taps; ++tap)
      for (int i = 0; i < count; ++i) *row++ = axis.weights[i * axis.pitch + tap];
    return {table, count};
  }
};

}  // namespace jpeg
