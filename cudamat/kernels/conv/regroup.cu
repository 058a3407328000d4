// Rearranges an operand of a grouped convolution. Constants: ORDER, In, IN_PITCH, IN_CHANNELS, IN_PIXELS, PIXELS, V,
// and the filters' TAPS, GROUP_FILTERS and GROUP_CHANNELS.
#include "common/epilogue.cuh"

enum Order { WIDEN, NARROW, PACK, PACK_TRANSPOSED, UNPACK, SPLIT };  // Mirrors ops/conv_groups.py.

struct Source {
  u32 pixel, channel;
  bool exists = true;
};

inline Source source_of(u32 pixel, u32 channel) {
  // `start` is the first channel of this filter's group, in the widened filters.
  const u32 start = pixel / (TAPS * GROUP_FILTERS) * GROUP_CHANNELS % (ORDER == WIDEN ? OUT_CHANNELS : IN_CHANNELS);
  switch (ORDER) {
    case WIDEN: return {pixel, channel - start, channel - start < GROUP_CHANNELS};
    case NARROW: return {pixel, channel + start};
    case PACK: return {channel * TAPS + pixel / GROUP_CHANNELS, pixel % GROUP_CHANNELS};
    case PACK_TRANSPOSED: {
      const u32 filter = channel / GROUP_CHANNELS * GROUP_FILTERS + pixel % GROUP_FILTERS;
      return {filter * TAPS + pixel / GROUP_FILTERS, channel % GROUP_CHANNELS};
    }
    case UNPACK: return {pixel % TAPS * GROUP_CHANNELS + channel, pixel / TAPS};
    default: return {pixel % IN_PIXELS, pixel / IN_PIXELS * OUT_CHANNELS + channel};
  }
}

extern "C" __global__ void regroup(const In* from, const Epilogue epilogue) {
  grid_dependency_wait();
  const Item<PIXELS, V> item;
  if (!item.exists) return;
  float values[V];
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const Source source = source_of(item.pixel, item.channel + i);
    const bool exists = source.exists && (OUT_CHANNELS == OUT_PITCH || item.channel + i < OUT_CHANNELS);
    values[i] = exists ? widen(from[i64(source.pixel) * IN_PITCH + source.channel]) : 0;
  }
  epilogue.write(item.pixel, item.channel, values);
}
