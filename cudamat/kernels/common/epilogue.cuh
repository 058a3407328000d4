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

  using Math = MathFor<Out>;
  static constexpr bool READS_SAVED = BACKWARD_ACTIVATION != LINEAR && !HAS_RELU_MASK;
  static constexpr int FETCHED = (ADDEND != ABSENT) + HAS_RESIDUAL + READS_SAVED;  // vectors in `Operands`

  // Broadcast operands have the pitch CHANNEL_PITCH, which exceeds OUT_PITCH if `out` views a pixel as several.
  static constexpr bool HAS_UNIFORM_BIAS = BIAS_PIXELS == 1, HAS_UNIFORM_TABLE = CHANNEL_PITCH == OUT_PITCH;
  static constexpr bool HAS_UNIFORM_FACTORS = MULTIPLIER == PER_CHANNEL && HAS_UNIFORM_TABLE;
  static constexpr bool HAS_VARYING_COEFFICIENTS =
      BIAS_PIXELS > 1 || (HAS_SAVED_TABLE && !HAS_UNIFORM_TABLE) || (MULTIPLIER != ABSENT && !HAS_UNIFORM_FACTORS);

  template <int V> struct Coefficients {
    Vector<float, V> biases, scales, shifts;
    Vector<Multiplier, V> factors;
  };

  template <int V> struct Operands {
    Vector<Out, V> addend, residual, saved;
    u32 bits;
    Coefficients<V> varying;
  };

  // Loads the coefficients that are the same for all pixels. No load can move above an earlier store, so a kernel that
  // writes several vectors calls this and `fetch` for all of them first.
  template <int V> Coefficients<V> uniform(int channel) const { return coefficients<V, true>(0, channel); }

  // Loads the other operands of `write`.
  template <int V> Operands<V> fetch(int pixel, int channel) const {
    Operands<V> operands = {};
    const i64 at = i64(pixel) * OUT_PITCH + channel;
    if constexpr (ADDEND != ABSENT) operands.addend = load<V>(addend + offset<ADDEND>(pixel, channel));
    if constexpr (HAS_RESIDUAL) operands.residual = load<V>(residual + at);
    if constexpr (HAS_RELU_MASK) operands.bits = reinterpret_cast<const u8*>(saved)[u64(at) / 8];
    if constexpr (READS_SAVED) operands.saved = load<V>(saved + at);
    operands.varying = coefficients<V, false>(pixel, channel);
    return operands;
  }

  // Applies the epilogue, and stores the result if it `exists`. Returns what it stored, or else zeros, and leaves the
  // result unrounded in `values`. A kernel that has added the bias itself clears ADDS_BIAS.
  template <int V, bool ADDS_BIAS = true>
  Vector<Out, V> write(int pixel, int channel, float (&values)[V], const Operands<V>& operands,
                       const Coefficients<V>& uniform, bool exists = true) const {
    static_assert(OUT_PITCH % V == 0 && (V == 4 || V == 8));
    RandomBits bits;
    if constexpr (DROP_THRESHOLD > 0) {
      bits = dropout_bits(dropout_key, *step, pixel, OUT_CHANNELS, channel);
      if (V == 4 && channel % 8) bits.word[0] = bits.word[2], bits.word[1] = bits.word[3];
    }
    const u32 mask = V == 4 ? operands.bits >> channel % 8 : operands.bits;
    const auto& biases = (HAS_UNIFORM_BIAS ? uniform : operands.varying).biases;
    const auto& factors = (HAS_UNIFORM_FACTORS ? uniform : operands.varying).factors;
    const auto& table = HAS_UNIFORM_TABLE ? uniform : operands.varying;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      float value = SCALE * values[i];
      if constexpr (ADDS_BIAS && BIAS_PIXELS > 0) value += biases[i];
      if constexpr (MULTIPLIER != ABSENT) value *= factors[MULTIPLIER == PER_IMAGE ? 0 : i];
      if constexpr (ADDEND != ABSENT) value += operands.addend[i];
      value = activate<Math>(ACTIVATION, value, SLOPE);
      if constexpr (DROP_THRESHOLD > 0)
        value = is_dropped(bits.word[i / 2], i, DROP_THRESHOLD) ? 0 : value * DROP_SCALE;
      if constexpr (HAS_RESIDUAL) value += operands.residual[i];
      const float at = HAS_SAVED_TABLE ? fmaf(table.scales[i], operands.saved[i], table.shifts[i]) : operands.saved[i];
      if constexpr (HAS_RELU_MASK) value = mask & 1 << i ? value * (1 / BACKWARD_KEEP_PROB) : 0;
      else value = activation_gradient<Math>(BACKWARD_ACTIVATION, value, at, BACKWARD_KEEP_PROB, BACKWARD_SLOPE);
      values[i] = OUT_CHANNELS == OUT_PITCH || channel + i < OUT_CHANNELS ? value : 0;
    }
    const auto rounded = pack<Out>(values);
    store_if(exists, out + i64(pixel) * OUT_STRIDE + channel, rounded);
    return exists ? rounded : Vector<Out, V>{};
  }

  template <int V> Vector<Out, V> write(int pixel, int channel, float (&values)[V], const Operands<V>& operands) const {
    return write(pixel, channel, values, operands, uniform<V>(channel));
  }

  template <int V> void write(int pixel, int channel, float (&values)[V]) const {
    write(pixel, channel, values, fetch<V>(pixel, channel));
  }

 private:
  template <int EXTENT> static i64 offset(u32 pixel, int channel) {
    if constexpr (EXTENT == PER_ELEMENT) return i64(pixel) * OUT_PITCH + channel;
    const i64 image = EXTENT == PER_CHANNEL ? 0 : pixel / IMAGE_PIXELS;
    if constexpr (EXTENT == PER_IMAGE) return 4 * image;
    return image * CHANNEL_PITCH + pixel % (CHANNEL_PITCH / OUT_PITCH) * OUT_PITCH + channel;
  }

  template <int V, bool UNIFORM> Coefficients<V> coefficients(u32 pixel, int channel) const {
    Coefficients<V> own = {};
    if constexpr (BIAS_PIXELS > 0 && HAS_UNIFORM_BIAS == UNIFORM)
      own.biases = load<V>(bias + i64(pixel % larger(BIAS_PIXELS, 1)) * OUT_PITCH + channel);
    if constexpr (MULTIPLIER != ABSENT && HAS_UNIFORM_FACTORS == UNIFORM) {
      const Multiplier* first = multiplier + offset<MULTIPLIER>(pixel, channel);
      if constexpr (MULTIPLIER == PER_IMAGE) own.factors.word[0] = load<2>(first).word[0];
      else own.factors = load<V>(first);
    }
    if constexpr (HAS_SAVED_TABLE && HAS_UNIFORM_TABLE == UNIFORM) {
      const float* column = saved_table + offset<PER_CHANNEL>(pixel, channel);
      own.scales = load<V>(column + SCALE_ROW * CHANNEL_PITCH),
      own.shifts = load<V>(column + SHIFT_ROW * CHANNEL_PITCH);
    }
    return own;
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
