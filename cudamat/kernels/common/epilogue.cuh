// The epilogue through which every image kernel writes its result:
//
//   out = activation_backward(dropout(activate(SCALE * value + bias + addend)))
//
// The constants and the struct's fields come from ops/epilogue.py. Padding channels are written as zeros. The pixels of
// `out` are OUT_STRIDE apart, which exceeds OUT_PITCH if `out` is a channel range of a wider image.
#pragma once
#include "common/activation.h"

// The number of channels per thread, for kernels that are free to choose.
constexpr int OUT_VECTOR = OUT_PITCH % 8 == 0 && sizeof(Out) == 2 ? 8 : 4;

struct Epilogue {
  Out* out;
  const float* bias;
  const Out* addend;
  const Out* saved;  // for the activation backward; with HAS_RELU_MASK, a mask with one byte per eight channels
  const i64* step;
  u64 dropout_key;

  template <int V> struct Operands {
    Vector<Out, V> addend, saved;
    u32 bits;
  };

  // Loads the operands of `write`. It is separate so that a kernel can issue several loads before it needs the first.
  template <int V> Operands<V> fetch(int pixel, int channel) const {
    Operands<V> operands = {};
    const i64 at = i64(pixel) * OUT_PITCH + channel;
    if constexpr (HAS_ADDEND) operands.addend = load<V>(addend + at);
    if constexpr (HAS_RELU_MASK) operands.bits = reinterpret_cast<const u8*>(saved)[u64(at) / 8];
    else if constexpr (BACKWARD_ACTIVATION != LINEAR) operands.saved = load<V>(saved + at);
    return operands;
  }

  template <int V> Vector<float, V> fetch_biases(int pixel, int channel) const {
    if constexpr (BIAS_PIXELS == 0) return {};
    else return load<V>(bias + i64(u32(pixel) % larger(BIAS_PIXELS, 1)) * OUT_PITCH + channel);
  }

  // Applies the epilogue and stores the result. Returns the stored vector, and leaves it unrounded in `values`.
  template <int V>
  Vector<Out, V> write(int pixel, int channel, float (&values)[V], const Operands<V>& operands,
                       const Vector<float, V>& biases) const {
    static_assert(OUT_PITCH % V == 0 && (V == 4 || V == 8));
    RandomBits bits;
    if constexpr (DROP_THRESHOLD > 0) {
      bits = dropout_bits(dropout_key, *step, pixel, OUT_CHANNELS, channel);
      if (V == 4 && channel % 8) bits.word[0] = bits.word[2], bits.word[1] = bits.word[3];
    }
    const u32 mask = V == 4 ? operands.bits >> channel % 8 : operands.bits;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      float value = SCALE * values[i];
      if constexpr (BIAS_PIXELS > 0) value += biases[i];
      if constexpr (HAS_ADDEND) value += operands.addend[i];
      value = activate(ACTIVATION, value, SLOPE);
      if constexpr (DROP_THRESHOLD > 0)
        value = is_dropped(bits.word[i / 2], i, DROP_THRESHOLD) ? 0 : value * DROP_SCALE;
      if constexpr (HAS_RELU_MASK) value = mask & 1 << i ? value * (1 / BACKWARD_KEEP_PROB) : 0;
      else
        value = activation_gradient(BACKWARD_ACTIVATION, value, operands.saved[i], BACKWARD_KEEP_PROB, BACKWARD_SLOPE);
      values[i] = OUT_CHANNELS == OUT_PITCH || channel + i < OUT_CHANNELS ? value : 0;
    }
    const auto rounded = pack<Out>(values);
    *reinterpret_cast<Vector<Out, V>*>(out + i64(pixel) * OUT_STRIDE + channel) = rounded;
    return rounded;
  }

  template <int V> Vector<Out, V> write(int pixel, int channel, float (&values)[V], const Operands<V>& operands) const {
    return write(pixel, channel, values, operands, fetch_biases<V>(pixel, channel));
  }

  template <int V> void write(int pixel, int channel, float (&values)[V]) const {
    write(pixel, channel, values, fetch<V>(pixel, channel));
  }
};

// This thread's pixel and first channel, in a kernel with one thread per V channels of each of PIXELS pixels.
template <int PIXELS, int V> struct Item {
  static constexpr int PER_PIXEL = OUT_PITCH / V;
  static constexpr i64 COUNT = i64(PIXELS) * PER_PIXEL;
  u32 pixel, channel;
  bool exists;

  Item() {
    const auto number = thread_number<COUNT + 1024>();
    pixel = number / PER_PIXEL;
    channel = number % PER_PIXEL * V;
    exists = number < COUNT;
  }
};
