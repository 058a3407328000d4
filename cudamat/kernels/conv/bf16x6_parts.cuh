// Locates the float32 operands of `conv_bf16x6.cu`, and splits them into three bfloat16 parts. The rows' operand is
// `a`, and the columns' operand is `b`.
#pragma once
#include "conv/implicit_gemm.cuh"

constexpr int BK = 32, OWN_STEPS = ceil_div(DEPTH, BK), STEPS = OWN_STEPS + ceil_div(SHORTCUT_C, BK);

enum Part { HIGH, MIDDLE, LOW, PARTS };
// After this scaling, even the lowest bit of a subnormal float32 is a bfloat16.
constexpr float PART_SCALE = 0x1p16f;

// Splits two floats into pairs of bfloat16, which sum to exactly PART_SCALE times the floats unless that overflows.
inline void split_pair(float first, float second, u32& high, u32& middle, u32& low) {
  first *= PART_SCALE, second *= PART_SCALE;
  const auto take = [&](u32& part) {
    const Vector<bf16, 2> rounded{part = narrow_pair<bf16>(first, second)};
    first -= rounded[0], second -= rounded[1];
  };
  take(high), take(middle), take(low);
}

struct Element {
  const float* operand;
  Source source;
};

// These two locate an element by its `depth` within a step.
inline Element a_element(const Operands& operands, u32 row, int step, u32 depth) {
  if (SHORTCUT_C > 0 && step >= OWN_STEPS)
    return {operands.shortcut_image, matrix_element<POINTS, SHORTCUT_C>(row, (step - OWN_STEPS) * BK + depth)};
  if constexpr (MODE == WEIGHT_GRADIENT)
    return {operands.other, matrix_element<POINTS, DY_PITCH>(step * BK + depth, row)};
  return {operands.image, im2col_element(row, step * BK + depth)};
}

inline Element b_element(const Operands& operands, u32 column, int step, u32 depth) {
  if (SHORTCUT_C > 0 && step >= OWN_STEPS)
    return {operands.shortcut_filters, matrix_element<FILTERS, SHORTCUT_C>(column, (step - OWN_STEPS) * BK + depth)};
  if constexpr (MODE == WEIGHT_GRADIENT) return {operands.image, im2col_element(step * BK + depth, column)};
  if constexpr (MODE == INPUT_GRADIENT) return {operands.other, flipped_filter_element(step * BK + depth, column)};
  return {operands.other, matrix_element<FILTERS, DEPTH>(column, step * BK + depth)};
}

// One step of an operand consists of lines of 32 elements that are adjacent in global memory. A line of a transposed
// operand holds 32 rows or columns at one depth, and their 32 depths follow each other. Each thread of a warpgroup
// moves the same four elements of every 16th line. This is its i-th vector.
template <bool TRANSPOSED> struct Piece {
  int line, position, index, depth;  // `index` is the row or the column.

  explicit Piece(int i)
      : line(threadIdx.x % 128 / 8 + 16 * i),
        position(threadIdx.x % 8 * 4),
        index(TRANSPOSED ? 32 * (i / 2) + position : line),
        depth(TRANSPOSED ? threadIdx.x % 128 / 8 + 16 * (i % 2) : position) {}
};

// One step of `b`'s parts, swizzled as wgmma reads them.
struct alignas(1024) SplitB {
  bf16 lines[PARTS][BN][32];
};

// A thread's share of one step of `b`.
struct LoadedB {
  Vector<float, 4> vectors[BN / 16];

  LoadedB(const Operands& operands, int column, int step) {
#pragma unroll
    for (int i = 0; i < BN / 16; ++i) {
      const Piece<B_TRANSPOSED> piece(i);
      const Element element = b_element(operands, column + piece.index, step, piece.depth);
      vectors[i] = load_or_zeros<4>(element.operand, element.source);
    }
  }

  void split_into(SplitB& b) const {
#pragma unroll
    for (int i = 0; i < BN / 16; ++i) {
      const Piece<B_TRANSPOSED> piece(i);
      Vector<bf16, 4> parts[PARTS];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        split_pair(vectors[i][2 * j], vectors[i][2 * j + 1], parts[HIGH].word[j], parts[MIDDLE].word[j],
                   parts[LOW].word[j]);
      const int swizzled = piece.position ^ threadIdx.x / 16 % 4 * 8;  // by bits 1 and 2 of the line's number
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        *reinterpret_cast<Vector<bf16, 4>*>(&b.lines[part][piece.line][swizzled]) = parts[part];
    }
  }
};
