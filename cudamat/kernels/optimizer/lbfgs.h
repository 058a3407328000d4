// The L-BFGS direction for one tensor. The layout of its memory is described in ops/lbfgs.py.
#pragma once
#include "common/thread_group.h"
#include "optimizer/update_rule.h"

struct Lbfgs {
  i64 length, capacity;
  float *memory, *gradient;
  const float* weights;
  int* ring;  // the index of the oldest pair, and the number of points, which is one more than the pairs

  // Replaces `gradient` by the direction. `alphas` has room for `capacity` numbers. A thread touches only its own
  // elements.
  void find_direction(const Rule& rule, const ScheduledValues& scheduled, double* alphas) const {
    if (!scheduled.started || scheduled.skipped) return;
    const ThreadGroup group;
    const auto each = [&](auto body) {
      for (i64 i = group.rank; i < length; i += group.size) body(i);
    };
    const auto sum = [&](auto term) {
      double total = 0;
      each([&](i64 i) { total += term(i); });
      return group.sum(total);
    };
    const auto dot = [&](const float* a, const float* b) { return sum([&](i64 i) { return double(a[i]) * b[i]; }); };
    int start = ring[0], pairs = ring[1] - 1;
    const auto s = [&](int age) { return memory + (2 + (start + age) % capacity) * length; };
    const auto y = [&](int age) { return s(age) + capacity * length; };
    float *q = gradient, *old_weights = memory, *old_gradient = memory + length;

    each([&](i64 i) { q[i] = scheduled.scaled(q[i]) + rule.l2_decay * weights[i]; });
    const double curvature = sum([&](i64 i) { return double(weights[i] - old_weights[i]) * (q[i] - old_gradient[i]); });
    if (pairs >= 0 && curvature > 0) {
      float *new_s = s(pairs), *new_y = y(pairs);
      each([&](i64 i) { new_s[i] = weights[i] - old_weights[i], new_y[i] = q[i] - old_gradient[i]; });
      if (pairs < capacity) ++pairs;
      else start = (start + 1) % capacity;
    }
    each([&](i64 i) { old_weights[i] = weights[i], old_gradient[i] = q[i]; });
    pairs = larger(pairs, 0);
    if (group.rank == 0) ring[0] = start, ring[1] = pairs + 1;

    for (int age = pairs - 1; age >= 0; --age) {
      const float *own_s = s(age), *own_y = y(age);
      const double alpha = alphas[age] = dot(own_s, q) / dot(own_s, own_y);
      each([&](i64 i) { q[i] -= float(alpha) * own_y[i]; });
    }
    if (pairs) {
      const float scale = dot(s(pairs - 1), y(pairs - 1)) / dot(y(pairs - 1), y(pairs - 1));
      each([&](i64 i) { q[i] *= scale; });
    }
    for (int age = 0; age < pairs; ++age) {
      const float *own_s = s(age), *own_y = y(age);
      const float weight = alphas[age] - dot(own_y, q) / dot(own_s, own_y);
      each([&](i64 i) { q[i] += weight * own_s[i]; });
    }
  }
};
