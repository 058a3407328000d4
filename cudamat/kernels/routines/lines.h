// Routines that work along the rows, columns or diagonal of a matrix.
#pragma once
#include "common/safe_squares.h"
#include "routines/routine.h"

namespace routines {

// Runs over a column of `side` cells. If `v` is null, `scalar` is the operand.
inline void change_diagonal(Cell cell, Reusable x, const float* v, float* out, i64 side, float scalar, i64 multiplies) {
  const i64 at = cell.at * (side + 1);
  const float operand = v ? v[cell.at] : scalar;
  out[at] = multiplies ? x[at] * operand : x[at] + operand;
}
ROUTINE(change_diagonal);

// Replaces each line's sum of squares by its factor. A line of zeros has no direction, and stays as it is.
inline void limiting_factors(Cell cell, double* squares, float limit, i64 always) {
  const double length = sqrt(squares[cell.at]);
  squares[cell.at] = length > limit || (always && length > 0) ? limit / length : 1;
}
ROUTINE(limiting_factors);

inline void scale_lines(Cell cell, Reusable x, const double* factors, float* out, i64 of_rows) {
  out[cell.at] = x[cell.at] * factors[of_rows ? cell.row : cell.column];
}
ROUTINE(scale_lines);

// Computes the gradient with respect to v of v / |v|, whose own gradient is x. Runs with one team per row.
inline void unit_rows_gradient(Team team, Reusable x, Reusable v, float* out, i64 rows, i64 columns) {
  const i64 first = team.column + rows * team.rank, step = rows * team.size;
  // Returns false, with nothing written, if a sum of Numbers is out of range.
  const auto compute_with = [&](auto number, auto sum) {
    using Number = decltype(number);
    decltype(sum) squares = 0, products = 0;
#pragma unroll(sizeof(Number) == sizeof(float) ? 4 : 1)
    for (i64 at = first; at < rows * columns; at += step)
      squares += Number(v[at]) * v[at], products += Number(v[at]) * x[at];
    const Number square = team.sum(squares), product = team.sum(products);
    if (sizeof(Number) == sizeof(float) && !(is_in_safe_range(square) && is_in_safe_range(product))) return false;
    const Number projection = product / square, length = sqrt(square);
#pragma unroll(sizeof(Number) == sizeof(float) ? 4 : 1)
    for (i64 at = first; at < rows * columns; at += step) out[at] = (x[at] - v[at] * projection) / length;
    return true;
  };
  if (!compute_with(float(), Team::Sum())) compute_with(double(), double());
}
ROUTINE(unit_rows_gradient);

// Each member takes a chunk of the column, and starts from the total of the chunks above.
inline void running_sums(Team team, Reusable x, float* out, i64 rows) {
  const i64 chunk = ceil_div(rows, i64(team.size)), top = rows * team.column;
  const i64 first = top + chunk * team.rank, last = smaller(first + chunk, top + rows);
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
inline void sparse_matmul(Cell cell, const i64* starts, const i64* columns, const float* values, const float* dense,
                          float* out, i64 dense_rows, float mult) {
  const auto term = [=, own = dense + dense_rows * cell.column](i64 i) { return values[i] * own[columns[i]]; };
  out[cell.at] = mult * long_sum<float>(starts[cell.row], starts[cell.row + 1], 1, term);
}
ROUTINE(sparse_matmul);

}  // namespace routines
