// The epilogue through which every image kernel writes its result:
//
//   out = activation_backward(dropout(activate((SCALE * value + bias) * multiplier + addend)) + residual)
//
// The constants and the struct's fields come from ops/epilogue.py. Padding channels are written as zeros. The pixels of
// `out` are OUT_STRIDE apart, which exceeds OUT_PITCH if `out` is a channel range of a wider image.
#pragma once
#include "common/activation.h"
#include "common/approximate_math.cuh"
#include "norm/coefficients.h"

// The number of channels per thread, for kernels that are free to choose.
constexpr int OUT_VECTOR = OUT_PITCH % 8 == 0 && sizeof(Out) == 2 ? 8 : 4;

struct Epilogue {
  Out* out;
  const float* bias;
  const Multiplier* multiplier;
  const Out *addend, *residual;
  const Out* saved;          // for the activation backward; with HAS_RELU_MASK, a mask with one byte per eight channels
  const float* saved_table;  // With HAS_SAVED_TABLE, the activation's input is this table's affine map of `saved`.
  const i64* step;
  u64 dropout_key;

  // Says what an operand has a value for. Mirrors `Extent` in ops/epilogue.py.
  enum Extent { ABSENT, PER_CHANNEL, PER_IMAGE, PER_IMAGE_AND_CHANNEL, PER_ELEMENT };

  using Math = Choice<sizeof(Out) == 2, ApproximateMath, LibraryMath>::Type;
  static constexpr bool READS_SAVED = BACKWARD_ACTIVATION != LINEAR && !HAS_RELU_MASK;
  static constexpr int FETCHED = (ADDEND == PER_ELEMENT) + HAS_RESIDUAL + READS_SAVED;  // images as large as `out`

  template <int V> struct Operands {
    Vector<Out, V> addend, residual, saved;
    u32 bits;
  };

  // Loads the operands of `write`. It is separate so that a kernel can issue several loads before it needs the first.
  template <int V> Operands<V> fetch(int pixel, int channel) const {
    Operands<V> operands = {};
    const i64 at = i64(pixel) * OUT_PITCH + channel;
    if constexpr (ADDEND == PER_ELEMENT) operands.addend = load<V>(addend + at);
    if constexpr (HAS_RESIDUAL) operands.residual = load<V>(residual + at);
    if constexpr (HAS_RELU_MASK) operands.bits = reinterpret_cast<const u8*>(saved)[u64(at) / 8];
    if constexpr (READS_SAVED) operands.saved = load<V>(saved + at);
    return operands;
  }

  // Loads from a broadcast operand. Its pitch, CHANNEL_PITCH, exceeds OUT_PITCH if `out` views a pixel as several.
  template <int EXTENT, int V, class T> static Vector<float, V> broadcast(const T* operand, u32 pixel, int channel) {
    float values[V] = {};
    const i64 image = EXTENT == PER_CHANNEL ? 0 : pixel / IMAGE_PIXELS;
    if constexpr (EXTENT == PER_IMAGE) {
      for (float& value : values) value = widen(operand[4 * image]);
    } else if constexpr (EXTENT == PER_CHANNEL || EXTENT == PER_IMAGE_AND_CHANNEL) {
      const auto loaded =
          load<V>(operand + image * CHANNEL_PITCH + pixel % (CHANNEL_PITCH / OUT_PITCH) * OUT_PITCH + channel);
#pragma unroll
      for (int i = 0; i < V; ++i) values[i] = loaded[i];
    }
    return pack<float>(values);
  }

  template <int V> Vector<float, V> fetch_biases(int pixel, int channel) const {
    if constexpr (BIAS_PIXELS == 0) return {};
    else return load<V>(bias + i64(u32(pixel) % larger(BIAS_PIXELS, 1)) * OUT_PITCH + channel);
  }

  // Applies the epilogue and stores the result. Returns the stored vector, and leaves it unrounded in `values`.
  // A kernel that has added the bias itself clears ADDS_BIAS.
  template <int V, bool ADDS_BIAS = true>
  Vector<Out, V> write(int pixel, int channel, float (&values)[V], const Operands<V>& operands,
                       const Vector<float, V>& biases) const {
    static_assert(OUT_PITCH % V == 0 && (V == 4 || V == 8));
    RandomBits bits;
    if constexpr (DROP_THRESHOLD > 0) {
      bits = dropout_bits(dropout_key, *step, pixel, OUT_CHANNELS, channel);
      if (V == 4 && channel % 8) bits.word[0] = bits.word[2], bits.word[1] = bits.word[3];
    }
    const u32 mask = V == 4 ? operands.bits >> channel % 8 : operands.bits;
    const auto factors = broadcast<MULTIPLIER, V>(multiplier, pixel, channel);
    const auto terms = broadcast<ADDEND, V>(addend, pixel, channel);
    const auto table_row = [&](int row) {
      return broadcast<HAS_SAVED_TABLE ? PER_CHANNEL : ABSENT, V>(saved_table + row * CHANNEL_PITCH, pixel, channel);
    };
    const auto saved_scales = table_row(SCALE_ROW), saved_shifts = table_row(SHIFT_ROW);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      float value = SCALE * values[i];
      if constexpr (ADDS_BIAS && BIAS_PIXELS > 0) value += biases[i];
      if constexpr (MULTIPLIER != ABSENT) value *= factors[i];
      if constexpr (ADDEND != ABSENT) value += ADDEND == PER_ELEMENT ? operands.addend[i] : terms[i];
      value = activate<Math>(ACTIVATION, value, SLOPE);
      if constexpr (DROP_THRESHOLD > 0)
        value = is_dropped(bits.word[i / 2], i, DROP_THRESHOLD) ? 0 : value * DROP_SCALE;
      if constexpr (HAS_RESIDUAL) value += operands.residual[i];
      const float at = HAS_SAVED_TABLE ? fmaf(saved_scales[i], operands.saved[i], saved_shifts[i]) : operands.saved[i];
      if constexpr (HAS_RELU_MASK) value = mask & 1 << i ? value * (1 / BACKWARD_KEEP_PROB) : 0;
      else value = activation_gradient<Math>(BACKWARD_ACTIVATION, value, at, BACKWARD_KEEP_PROB, BACKWARD_SLOPE);
      values[i] = OUT_CHANNELS == OUT_PITCH || channel + i < OUT_CHANNELS ? value : 0;
    }
    const auto rounded = pack<Out>(values);
    *reinterpret_cast<Vector<Out, V>*>(out + i64(pixel) * OUT_STRIDE + channel) = rounded;
    return rounded;
  }

  template <int V, bool ADDS_BIAS = true>
  Vector<Out, V> write(int pixel, int channel, float (&values)[V], const Operands<V>& operands) const {
    return write<V, ADDS_BIAS>(pixel, channel, values, operands, fetch_biases<V>(pixel, channel));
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
