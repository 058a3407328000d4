// The arithmetic of a running average. The contract is in ops/average.py.
#pragma once
#include "common/portable.h"

// Returns the weight of the newest value, after `count` earlier ones. It is 1 for the first value of a period.
inline float average_rate(i64 count, i64 period, float power, float min_rate) {
  const i64 earlier = period > 0 ? count % period : count;
  return earlier ? larger((power + 1) / (power + 1 + float(earlier)), min_rate) : 1;
}

// A rate of 1 replaces the average, whatever it held.
inline float averaged(float average, float value, float rate) {
  return rate == 1 ? value : average + rate * (value - average);
}
