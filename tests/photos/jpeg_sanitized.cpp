// Decodes the files on its input, each after its length in 4 bytes, with the device's code. Every array has its own
// allocation, so that AddressSanitizer sees any overrun. A file is decoded with its threads in both orders, from memory
// that starts as zeros and as ones: the results differ if a stage has a race, or reads what nothing has written.
#include <cstdio>
#include <random>

#include "host_stages.hpp"
#include "planner.hpp"

using namespace jpeg;

struct ExactMemory {
  std::vector<std::unique_ptr<u8[]>>* arrays;
  u8 fill;

  template <class T> T* take(size_t count) {
    require(count * sizeof(T) < 32 << 20);
    return static_cast<T*>(memset(arrays->emplace_back(new u8[count * sizeof(T)]).get(), fill, count * sizeof(T)));
  }
  template <class T> T* host_copy_of(T* pointer) const { return pointer; }
};

// Returns nothing if the image is left to the CPU.
template <bool REVERSE> std::vector<u8> decode(const Stored& stored, const Layout& layout, Format format) {
  std::vector<std::unique_ptr<u8[]>> arrays;
  const ExactMemory memory{&arrays, REVERSE ? 0xFF : 0};
  std::vector<u8> out(format.bands * format.width * format.height, memory.fill);
  Planner planner(format, memory, memory, 1, 1);
  if (!planner.add(stored, layout, out.data())) return {};
  for (int stage = 0; stage < STAGES; ++stage)
    for (Pass pass = planner.pass; pass.round < (stage ? 1 : planner.rounds()); ++pass.round)
      run_on_host<REVERSE>(stage, pass, planner.widths[stage] + 1, planner.height_of(stage));
  return has_failed(planner.failures) ? std::vector<u8>() : out;
}

int main() {
  std::minstd_rand generator;
  const auto below = [&](int limit) { return int(generator() % limit); };
  constexpr size_t CAPACITY = 1 << 20;
  const std::unique_ptr<u8[]> room(new u8[CAPACITY]);
  int files = 0, prepared = 0, decoded = 0;
  for (u32 length; fread(&length, sizeof length, 1, stdin); ++files) {
    const std::unique_ptr<char[]> file(new char[length]);
    if (fread(file.get(), 1, length, stdin) != length) return 1;
    const size_t capacity = below(8) ? CAPACITY : aligned(below(32 << 10));
    u8* start = room.get() + CAPACITY - capacity;
    Scan scan;
    try {
      scan = prepare({{file.get(), length}}, start, capacity);
    } catch (const Declined&) {
      continue;
    }
    const std::vector<u8> data(start, start + scan.bytes);
    const int reduction = 1 << below(4), across = ceil_div(scan.width, reduction),
              down = ceil_div(scan.height, reduction);
    const int width = scan.orientation < 5 ? across : down, height = scan.orientation < 5 ? down : across;
    const int left = below(2) * below(width), top = below(2) * below(height);
    const Rectangle reach{left, top, width - left - below(2) * below(width - left),
                          height - top - below(2) * below(height - top)};
    const Format format{4 + below(8), 4 + below(8), 1 + 2 * below(2), 1 + below(3), 128, false};
    const Rectangle to{below(2), below(2), format.width - 1 - below(2), format.height - 1 - below(2)};
    const Layout layout{reduction, {{reach, {0.25, 0, double(reach.width), reach.height - 0.25}, to, bool(below(2))}}};
    const Stored stored{scan, reinterpret_cast<size_t>(data.data())};
    const std::vector<u8> pixels = decode<false>(stored, layout, format);
    if (pixels != decode<true>(stored, layout, format)) return fprintf(stderr, "File %d has two results.\n", files);
    ++prepared, decoded += !pixels.empty();
  }
  printf("%d %d %d\n", files, prepared, decoded);
}
