// Reads the operands of an elementwise op, four consecutive elements at a time.
#pragma once
#include "matrix/formulas.h"

// Loads elements [first, first + count), in one instruction if possible.
inline void read(const float* from, i64 first, int count, float (&values)[4]) {
  if (count == 4 && u64(from) % 16 == 0) {
    const auto vector = load<4>(from + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = vector[i];
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = i < count ? from[first + i] : 0;
  }
}

template <int KIND> inline void read_operand(const Elementwise& op, i64 first, int count, float (&v)[4]) {
  if constexpr (KIND == MATRIX) {
    read(op.v, first, count, v);
  } else if constexpr (KIND == UNIFORM || KIND == NORMAL) {
    draw_four(KIND == NORMAL, op.random.bits(first / 4), v);
  } else {
    i64 column = op.size >> 32 ? first / op.rows : u32(first) / u32(op.rows), row = first - column * op.rows;
    if (KIND == COLUMN && row + 4 <= op.rows) return read(op.v + row, 0, 4, v);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      v[i] = KIND == SCALAR || i >= count ? op.scalar : op.v[KIND == ROW ? column : row];
      if (++row == op.rows) row = 0, ++column;
    }
  }
}
