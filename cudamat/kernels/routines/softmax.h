// Softmax, and what is computed from probabilities and labels.
#pragma once
#include "routine.h"

namespace routines {

// Where the classes of each case lie: cases are columns, or rows.
struct Cases {
  i64 classes, case_stride, class_stride;

  i64 at(i64 which, i64 label) const { return which * case_stride + label * class_stride; }
};

inline void softmax(Team team, Reusable x, float* out, Cases cases) {
  float top = -LARGEST_FLOAT;
  for (i64 i = team.rank; i < cases.classes; i += team.size) top = larger(top, x[cases.at(team.column, i)]);
  top = team.largest(top);
  Team::Sum sum = 0;
  for (i64 i = team.rank; i < cases.classes; i += team.size) sum += expf(x[cases.at(team.column, i)] - top);
  const float total = team.sum(sum);
  for (i64 i = team.rank; i < cases.classes; i += team.size)
    out[cases.at(team.column, i)] = expf(x[cases.at(team.column, i)] - top) / total;
}
ROUTINE(softmax);

// out = keep * x + weight * onehot(labels)
inline void add_one_hot(Cell cell, Reusable x, const float* labels, float* out, i64 cases_are_rows, float keep,
                        float weight) {
  const i64 label = index_of(labels[cases_are_rows ? cell.row : cell.column]);
  const bool is_hot = label == (cases_are_rows ? cell.column : cell.row);
  out[cell.at] = (keep == 0 ? 0 : keep * x[cell.at]) + (is_hot ? weight : 0);
}
ROUTINE(add_one_hot);

inline void cross_entropy_of_labels(Cell cell, const float* x, Reusable labels, float* out, Cases cases, float tiny) {
  const i64 label = index_of(labels[cell.at]);
  out[cell.at] = is_within(label, cases.classes) ? -logf(x[cases.at(cell.at, label)] + tiny) : not_a_number();
}
ROUTINE(cross_entropy_of_labels);

inline void match_labels(Cell cell, const float* guesses, Reusable labels, float* out) {
  out[cell.at] = index_of(guesses[cell.at]) == index_of(labels[cell.at]);
}
ROUTINE(match_labels);

}  // namespace routines
