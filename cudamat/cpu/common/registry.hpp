// Lets a loop register itself under the name of its kernel, so that it needs no header and no Cython.
//
//   static void shift(const Constants& constants, const Output& out, const float* x) { ... constants.at("OFFSET") ... }
//   REGISTER_LOOP(shift);
//
// The constants and the pointers after `out` are the kernel's. They come from `image_launch` in ops/launching.py.
#pragma once
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/images.hpp"
#include "common/parallel.hpp"

using Constants = std::map<std::string, double>;
using Loop = std::function<void(const Constants&, const Output&, const std::vector<void*>&)>;

inline std::map<std::string, Loop>& registered_loops() {
  static std::map<std::string, Loop> loops;
  return loops;
}

template <class... Pointers, size_t... INDEX>
Loop bind_pointers(void (*loop)(const Constants&, const Output&, Pointers...), std::index_sequence<INDEX...>) {
  return [loop](const Constants& constants, const Output& out, const std::vector<void*>& buffers) {
    if (buffers.size() != sizeof...(Pointers)) throw std::invalid_argument("A loop got the wrong number of buffers.");
    loop(constants, out, static_cast<Pointers>(buffers[INDEX])...);
  };
}

template <class... Pointers>
bool register_loop(const char* name, void (*loop)(const Constants&, const Output&, Pointers...)) {
  return registered_loops().emplace(name, bind_pointers(loop, std::index_sequence_for<Pointers...>())).second;
}

#define REGISTER_LOOP(name) static const bool name##_is_registered = register_loop(#name, name)
