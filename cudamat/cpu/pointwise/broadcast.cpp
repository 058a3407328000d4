// Computes terms of broadcast operands, and reduces them along some axes. See kernels/pointwise/broadcast.cu.
#include <algorithm>
#include <array>

#include "common/dispatch.hpp"
#include "common/registry.hpp"
#include "pointwise/terms.h"

namespace {

constexpr int OPERANDS = 4;
constexpr i64 RUN = 512;  // The terms along the innermost axis are computed this many at a time.
// A reduction with few results is split into parts. Their number depends on the shapes alone, and so do the results.
constexpr i64 ENOUGH_TASKS = 64;

using Offsets = std::array<i64, OPERANDS>;

struct Axis {
  i64 extent;
  Offsets strides;
  bool is_reduced;
};

// Some axes, innermost first, whose elements are numbered in the order of memory.
struct Axes {
  std::vector<Axis> axes;

  i64 count() const {
    i64 product = 1;
    for (const Axis& axis : axes) product *= axis.extent;
    return product;
  }

  Offsets moved(Offsets offsets, i64 index) const {
    for (const Axis& axis : axes) {
      const i64 outer = index < axis.extent ? 0 : index / axis.extent;
      for (int k = 0; k < OPERANDS; ++k) offsets[k] += (index - outer * axis.extent) * axis.strides[k];
      index = outer;
    }
    return offsets;
  }
};

// Returns the axes, innermost first. Neighbors that every operand treats alike are merged, to make long runs.
std::vector<Axis> merged_axes(const Constants& constants) {
  const char *names[] = {"IMAGES", "HEIGHT", "WIDTH", "CHANNELS"},
             *operands[] = {"A_AXES", "B_AXES", "C_AXES", "D_AXES"};
  std::vector<Axis> axes;
  Offsets sizes = {1, 1, 1, 1};
  for (int number = 3; number >= 0; --number) {
    const auto is_in = [&](const char* set) { return (int(constants.at(set)) >> number & 1) != 0; };
    Axis axis = {i64(constants.at(names[number])), {}, is_in("REDUCED_AXES")};
    if (axis.extent == 1) continue;
    bool continues = !axes.empty() && axes.back().is_reduced == axis.is_reduced;
    for (int k = 0; k < OPERANDS; ++k) {
      if (is_in(operands[k])) axis.strides[k] = sizes[k], sizes[k] *= axis.extent;
      continues = continues && !axes.back().strides[k] == !axis.strides[k];
    }
    if (continues) axes.back().extent *= axis.extent;
    else axes.push_back(axis);
  }
  return axes.empty() ? std::vector<Axis>{{1, {}, false}} : axes;
}

struct Problem {
  int term;
  Combine combine;
  std::array<const float*, OPERANDS> operands;
  Axis inner;
  Axes kept, reduced;  // These are the other axes.

  i64 runs() const { return ceil_div(inner.extent, RUN); }
  i64 length_of(i64 run) const { return smaller(RUN, inner.extent - run * RUN); }

  // Writes the terms of a run of the innermost axis, which starts at `offsets`.
  void compute(const Offsets& offsets, i64 run, float* __restrict__ terms) const {
    const i64 length = length_of(run);
    float repeated[OPERANDS][RUN];
    const float* from[OPERANDS];
    for (int k = 0; k < OPERANDS; ++k) {
      from[k] = inner.strides[k] ? operands[k] + offsets[k] + run * RUN : repeated[k];
      if (!inner.strides[k]) std::fill_n(repeated[k], length, operands[k][offsets[k]]);
    }
    const float *a = from[0], *b = from[1], *c = from[2], *d = from[3];
    with_constant<int(Term::COUNT)>(term, [&](auto kind) {
      for (i64 i = 0; i < length; ++i) terms[i] = term_of(Term(kind()), a[i], b[i], c[i], d[i]);
    });
  }

  // Returns the terms of such a run. They are written to `room`, unless they are just an operand's values.
  const float* terms_of(const Offsets& offsets, i64 run, float* room) const {
    if (Term(term) == Term::COPY && inner.strides[0]) return operands[0] + offsets[0] + run * RUN;
    compute(offsets, run, room);
    return room;
  }

  // Combines each term with its total. Sums are doubles, so that a long one keeps its digits.
  template <class T> void accumulate(double* __restrict__ totals, const T* terms, i64 length) const {
    if (combine == Combine::SUM)
      for (i64 i = 0; i < length; ++i) totals[i] += terms[i];
    else if (combine == Combine::MAXIMUM)
      for (i64 i = 0; i < length; ++i) totals[i] = maximum_of(totals[i], terms[i]);
    else
      for (i64 i = 0; i < length; ++i) totals[i] = minimum_of(totals[i], terms[i]);
  }
};

void map_terms(const Problem& problem, const Output& out) {
  const i64 runs = problem.runs();
  parallel_for(problem.kept.count() * runs, 2 * problem.length_of(0), [&](i64 first, i64 last) {
    i64 row = first / runs, run = first % runs, end = row * problem.inner.extent + run * RUN, finished = end;
    for (i64 task = first; task < last; ++task) {
      problem.compute(problem.kept.moved({}, row), run, out.data + end);
      end += problem.length_of(run);
      if (++run == runs) run = 0, ++row;
      if (end - finished >= 4 * RUN || task + 1 == last) out.finish(finished, end - finished), finished = end;
    }
  });
}

// A task computes one part of a run of results or, if the innermost axis is reduced, of one result.
void reduce_terms(const Problem& problem, const Output& out) {
  const bool folds = problem.inner.is_reduced;
  const i64 results = out.pixels() * out.channels, runs = problem.runs(), longest = problem.length_of(0);
  const i64 groups = problem.kept.count() * (folds ? 1 : runs), steps = problem.reduced.count() * (folds ? runs : 1);
  const i64 parts = smaller(ceil_div(ENOUGH_TASKS, groups), ceil_div(steps * longest, WORK_PER_THREAD));
  std::vector<double> partials(parts > 1 ? parts * results : 0);
  parallel_for(groups * parts, 2 * longest * ceil_div(steps, parts), [&](i64 first, i64 last) {
    for (i64 task = first; task < last; ++task) {
      const i64 part = task / groups, group = task % groups, row = folds ? group : group / runs;
      const i64 own_run = folds ? 0 : group % runs, start = folds ? row : row * problem.inner.extent + own_run * RUN;
      const Offsets offsets = problem.kept.moved({}, row);
      i64 length = problem.length_of(own_run);
      float room[RUN];
      double totals[RUN];
      std::fill_n(totals, length, identity_of(problem.combine));
      for (i64 step = steps * part / parts, end = steps * (part + 1) / parts; step < end; ++step) {
        const i64 run = folds ? step % runs : own_run;
        const float* terms = problem.terms_of(problem.reduced.moved(offsets, folds ? step / runs : step), run, room);
        problem.accumulate(totals, terms, problem.length_of(run));
      }
      for (; folds && length > 1; length -= length / 2)
        problem.accumulate(totals, totals + length - length / 2, length / 2);
      if (parts > 1) std::copy_n(totals, length, &partials[part * results + start]);
      else std::copy_n(totals, length, out.data + start);
    }
  });
  for (i64 part = 1; part < parts; ++part) problem.accumulate(partials.data(), &partials[part * results], results);
  if (parts > 1) std::copy_n(partials.data(), results, out.data);
  parallel_for(results, 1, [&](i64 first, i64 last) { out.finish(first, last - first); });
}

void broadcast(const Constants& constants, const Output& out, const float* a, const float* b, const float* c,
               const float* d) {
  const std::vector<Axis> axes = merged_axes(constants);
  Problem problem = {int(constants.at("TERM")), Combine(int(constants.at("COMBINE"))), {a, b, c, d}, axes[0], {}, {}};
  for (size_t i = 1; i < axes.size(); ++i)
    (axes[i].is_reduced ? problem.reduced : problem.kept).axes.push_back(axes[i]);
  (constants.at("REDUCED_AXES") ? reduce_terms : map_terms)(problem, out);
}
REGISTER_LOOP(broadcast);

}  // namespace
