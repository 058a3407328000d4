// Moves columns and rows by index. An index that is out of range reads NaN, and is never written to.
#pragma once
#include "routines/routine.h"

namespace routines {

inline i64 wrapped(i64 index, i64 count) { return index < 0 ? index + count : index; }

inline float element_or_nan(const float* x, i64 row, i64 column, i64 rows, i64 columns) {
  return is_within(column, columns) ? x[row + rows * column] : not_a_number();
}

inline void gather_columns(Cell cell, const float* x, const float* indices, float* out, i64 rows, i64 columns,
                           i64 wraps) {
  const i64 index = index_of(indices[cell.column]);
  out[cell.at] = element_or_nan(x, cell.row, wraps ? wrapped(index, columns) : index, rows, columns);
}
ROUTINE(gather_columns);

inline void add_gathered_columns(Cell cell, Reusable x, const float* v, const float* indices, float* out, i64 rows,
                                 i64 columns, float mult) {
  out[cell.at] = x[cell.at] + mult * element_or_nan(v, cell.row, index_of(indices[cell.column]), rows, columns);
}
ROUTINE(add_gathered_columns);

inline void scatter_columns(Cell cell, const float* source, const float* indices, float* x, i64 rows, i64 columns) {
  const i64 column = wrapped(index_of(indices[cell.column]), columns);
  if (is_within(column, columns)) x[cell.row + rows * column] = source[cell.at];
}
ROUTINE(scatter_columns);

// The second index of pair j is others[j * step + step - 1], so that one list can hold both.
inline void swap_columns(Cell cell, float* x, float* y, const float* ones, const float* others, i64 step, i64 rows,
                         i64 x_columns, i64 y_columns) {
  const i64 one = index_of(ones[cell.column * step]), other = index_of(others[cell.column * step + step - 1]);
  if (!is_within(one, x_columns) || !is_within(other, y_columns)) return;
  const float held = x[cell.row + rows * one];
  x[cell.row + rows * one] = y[cell.row + rows * other], y[cell.row + rows * other] = held;
}
ROUTINE(swap_columns);

// Each column of `out` scans all indices, so that it adds in a fixed order.
template <class Total>
inline void accumulate(Team team, const float* x, const float* indices, float* out, i64 rows, i64 columns, float mult,
                       i64 averages) {
  i64 matches = 0;
  team.fold<Total>(
      rows, 0,
      [&](auto take) {
        matches = 0;
        for (i64 j = 0; j < columns; ++j) {
          if (index_of(indices[j]) != team.column) continue;
          ++matches;
          take([&](Total sum, i64 row) { return sum + x[row + rows * j]; });
        }
      },
      [&](i64 row, Total sum) { out[row + rows * team.column] = mult * (averages && matches ? sum / matches : sum); });
}

inline void accumulate_columns(Team team, const float* x, const float* indices, float* out, i64 rows, i64 columns,
                               float mult, i64 averages) {
  accumulate<float>(team, x, indices, out, rows, columns, mult, averages);
}
ROUTINE(accumulate_columns);

inline void accumulate_columns_in_float64(Team team, const float* x, const float* indices, float* out, i64 rows,
                                          i64 columns, float mult, i64 averages) {
  accumulate<double>(team, x, indices, out, rows, columns, mult, averages);
}
ROUTINE(accumulate_columns_in_float64);

inline void repeat_rows(Cell cell, const float* x, float* out, i64 block) {
  out[cell.at] = x[cell.at - cell.row % block];
}
ROUTINE(repeat_rows);

// Locates the cells of a selection. An axis with a list takes its indices from there.
struct Strides {
  i64 first, down, across;

  i64 of(Cell cell, const i64* rows, const i64* columns) const {
    return first + (rows ? rows[cell.row] : cell.row) * down + (columns ? columns[cell.column] : cell.column) * across;
  }
};

inline void gather_strided(Cell cell, const float* x, float* out, Strides strides, const i64* rows,
                           const i64* columns) {
  out[cell.at] = x[strides.of(cell, rows, columns)];
}
ROUTINE(gather_strided);

// No element may be selected twice, and a list's -1 is skipped. Without `values`, it writes `number`.
inline void scatter_strided(Cell cell, const float* values, float number, float* x, Strides strides, const i64* rows,
                            const i64* columns) {
  if ((rows && rows[cell.row] < 0) || (columns && columns[cell.column] < 0)) return;
  x[strides.of(cell, rows, columns)] = values ? values[cell.at] : number;
}
ROUTINE(scatter_strided);

// Each of these updates a slice in place, with `values` or else with `number`.
#define UPDATE_STRIDED(name, assignment)                                                      \
  inline void name(Cell cell, const float* values, float number, float* x, Strides strides) { \
    x[strides.of(cell, nullptr, nullptr)] assignment values ? values[cell.at] : number;       \
  }                                                                                           \
  ROUTINE(name)

UPDATE_STRIDED(add_strided, +=);
UPDATE_STRIDED(subtract_strided, -=);
UPDATE_STRIDED(multiply_strided, *=);
UPDATE_STRIDED(divide_strided, /=);

// A cell of the next two routines is a run of at most `length` columns within a row. The runs cover the matrix.
struct Runs {
  i64 rows, columns, length;
};

inline void count_masked(Cell cell, const float* mask, float* counts, Runs runs) {
  int count = 0;
  for (i64 j = cell.column * runs.length; j < smaller((cell.column + 1) * runs.length, runs.columns); ++j)
    count += mask[cell.row + j * runs.rows] != 0;
  counts[cell.row * ceil_div(runs.columns, runs.length) + cell.column] = count;
}
ROUTINE(count_masked);

// `bounds` is the running sum of the counts, from 0 on. An element that is not chosen is overwritten by the next one.
inline void gather_masked(Cell cell, const float* mask, const float* x, const i64* bounds, float* out, Runs runs) {
  const i64 run = cell.row * ceil_div(runs.columns, runs.length) + cell.column, end = bounds[run + 1];
  for (i64 next = bounds[run], at = cell.row + cell.column * runs.length * runs.rows; next < end; at += runs.rows) {
    out[next] = x[at];
    next += mask[at] != 0;
  }
}
ROUTINE(gather_masked);

inline void choose(Cell cell, Reusable condition, Reusable yes, Reusable no, float* out) {
  out[cell.at] = condition[cell.at] != 0 ? yes[cell.at] : no[cell.at];
}
ROUTINE(choose);

}  // namespace routines
