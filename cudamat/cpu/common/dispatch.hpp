// Turns a number that is known at run time into a constant, so that a loop which switches on it can be vectorized.
#pragma once
#include <type_traits>

// Calls use(constant), where the constant equals `value`, which must be in [0, COUNT).
template <int COUNT, class Use> inline void with_constant(int value, const Use& use) {
  if constexpr (COUNT > 0) {
    if (value == COUNT - 1) use(std::integral_constant<int, COUNT - 1>());
    else with_constant<COUNT - 1>(value, use);
  }
}
