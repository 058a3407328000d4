// Work along the rows, columns or diagonal of a matrix.
#pragma once
#include "routine.h"

namespace routines {

// Run over a column of `side` cells. `v` may be null, for the scalar.
inline void change_diagonal(Cell cell, Reusable x, const float* v, float* out, i64 side, float scalar, i64 multiplies) {
  const i64 at = cell.at * (side + 1);
  const float operand = v ? v[cell.at] : scalar;
  out[at] = multiplies ? x[at] * operand : x[at] + operand;
}
ROUTINE(change_diagonal);

// A line of zeros has no direction, and stays as it is.
inline void limit_lengths(Cell cell, Reusable x, const float* squares, float* out, i64 of_rows, float limit,
                          i64 always) {
  const float length = sqrtf(squares[of_rows ? cell.row : cell.column]);
  out[cell.at] = length > limit || (always && length > 0) ? x[cell.at] * (limit / length) : x[cell.at];
}
ROUTINE(limit_lengths);

// A team for each row. The gradient of v / |v|, given x for the gradient of that.
inline void unit_rows_gradient(Team team, Reusable x, Reusable v, float* out, i64 rows, i64 columns) {
  const i64 first = team.column + rows * team.rank, step = rows * team.size;
  Team::Sum squares = 0, products = 0;
  for (i64 at = first; at < rows * columns; at += step) squares += v[at] * v[at], products += v[at] * x[at];
  const float square = team.sum(squares), share = team.sum(products) / square, length = sqrtf(square);
  for (i64 at = first; at < rows * columns; at += step) out[at] = (x[at] - v[at] * share) / length;
}
ROUTINE(unit_rows_gradient);

// Each member takes a stretch of the column, and starts from the total of the stretches above.
inline void running_sums(Team team, Reusable x, float* out, i64 rows) {
  const i64 stretch = ceil_div(rows, i64(team.size)), top = rows * team.column;
  const i64 first = top + stretch * team.rank, last = smaller(first + stretch, top + rows);
  double own = 0, sum = 0;
  for (i64 at = first; at < last && team.rank < team.size - 1; ++at) own += x[at];
  for (int member = 0; member < team.size - 1; ++member) {
    const double theirs = team.sum(member == team.rank ? own : 0);
    if (member < team.rank) sum += theirs;
  }
  for (i64 at = first; at < last; ++at) out[at] = sum += x[at];
}
ROUTINE(running_sums);

// Row r of the sparse matrix has the values and columns in [starts[r], starts[r + 1]).
inline void sparse_product(Cell cell, const i64* starts, const i64* columns, const float* values, const float* dense,
                           float* out, i64 dense_rows, float mult) {
  float sum = 0;
  for (i64 i = starts[cell.row]; i < starts[cell.row + 1]; ++i)
    sum += values[i] * dense[columns[i] + dense_rows * cell.column];
  out[cell.at] = mult * sum;
}
ROUTINE(sparse_product);

}  // namespace routines
