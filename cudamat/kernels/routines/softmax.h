// Softmax, and routines on probabilities and labels.
#pragma once
#include "routines/routine.h"

namespace routines {

// The strides of samples and classes. Samples are either columns or rows.
struct SampleLayout {
  i64 classes, sample_stride, class_stride;

  i64 at(i64 which, i64 label) const { return which * sample_stride + label * class_stride; }
};

inline void softmax(Team team, Reusable x, float* out, SampleLayout samples) {
  float top = -MAX_FLOAT;
  for (i64 i = team.rank; i < samples.classes; i += team.size) top = larger(top, x[samples.at(team.column, i)]);
  top = team.largest(top);
  const auto weight = [&](i64 i) { return expf(x[samples.at(team.column, i)] - top); };
  const float total = team.sum(long_sum<Team::Sum>(team.rank, samples.classes, team.size, weight));
  for (i64 i = team.rank; i < samples.classes; i += team.size) out[samples.at(team.column, i)] = weight(i) / total;
}
ROUTINE(softmax);

inline void subtract_one_hot(Cell cell, Reusable x, const float* labels, float* out, i64 samples_are_rows) {
  const i64 label = index_of(labels[samples_are_rows ? cell.row : cell.column]);
  out[cell.at] = label == (samples_are_rows ? cell.column : cell.row) ? x[cell.at] - 1 : x[cell.at];
}
ROUTINE(subtract_one_hot);

// Sets out = keep * out + onehot(rows), where `rows` has one row index per column.
inline void mark_rows(Cell cell, const i64* rows, float* out, float keep) {
  blend(out[cell.at], keep, rows[cell.column] == cell.row);
}
ROUTINE(mark_rows);

inline void cross_entropy_of_labels(Cell cell, const float* x, Reusable labels, float* out, SampleLayout samples,
                                    float tiny) {
  const i64 label = index_of(labels[cell.at]);
  out[cell.at] = is_within(label, samples.classes) ? -logf(x[samples.at(cell.at, label)] + tiny) : not_a_number();
}
ROUTINE(cross_entropy_of_labels);

inline void match_labels(Cell cell, const i64* predictions, Reusable labels, float* out) {
  out[cell.at] = predictions[cell.at] == index_of(labels[cell.at]);
}
ROUTINE(match_labels);

}  // namespace routines
