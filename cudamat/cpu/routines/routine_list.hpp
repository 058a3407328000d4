// Lists routines by name, with a loop for each. A source file includes this, and then the routines' headers.
#pragma once
#include <map>
#include <string>
#include <type_traits>

#include "common/parallel.hpp"
#include "routines/routine.h"

namespace cpu {

struct Routine {
  std::string file, signature;
  bool by_teams;
  void (*loop)(const Call&);

  void run(const Call& call) const { loop(call); }
};

inline std::map<std::string, Routine>& listed_routines() {
  static std::map<std::string, Routine> routines;
  return routines;
}

// Returns a letter for each word that the caller packs; a struct of integers is a tuple in brackets.
template <class T> std::string letters_of() {
  if constexpr (std::is_same_v<T, i64>) return "i";
  else if constexpr (std::is_same_v<T, float>) return "f";
  else if constexpr (std::is_same_v<T, Random>) return "n";
  else if constexpr (std::is_same_v<T, Reusable>) return "u";
  else if constexpr (std::is_pointer_v<T>) return std::is_const_v<std::remove_pointer_t<T>> ? "r" : "w";
  else {
    static_assert(std::is_class_v<T> && alignof(T) == 8 && std::has_unique_object_representations_v<T>);
    return "(" + std::string(sizeof(T) / 8, 'i') + ")";
  }
}

template <auto FUNCTION, class Unit, class... Parameters> void loop_over(const Call& call) {
  const i64 rows = call.rows;
  if constexpr (std::is_same_v<Unit, Team>) {
    parallel_for(call.columns, rows * call.cost, [&](i64 first, i64 last) {
      unpack(Types<Parameters...>(), call.words, [&](Parameters... arguments) {
        for (i64 column = first; column < last; ++column) FUNCTION(Team{column, 0}, arguments...);
      });
    });
  } else {
    parallel_for(rows * call.columns, call.cost, [&](i64 first, i64 last) {
      unpack(Types<Parameters...>(), call.words, [&](Parameters... arguments) {
        for (i64 column = first / rows, top = column * rows; top < last; ++column, top += rows) {
          const i64 end = smaller(rows, last - top);
          for (i64 row = larger(first - top, 0ll); row < end; ++row)
            FUNCTION(Cell{row, column, top + row}, arguments...);
        }
      });
    });
  }
}

template <auto FUNCTION, class Unit, class... Parameters>
bool list_routine(void (*)(Unit, Parameters...), const char* name, const char* file) {
  static_assert((words_in<Parameters> + ... + 0) <= MAX_WORDS);
  listed_routines()[name] = {file, (letters_of<Parameters>() + ... + ""), std::is_same_v<Unit, Team>,
                             loop_over<FUNCTION, Unit, Parameters...>};
  return true;
}

}  // namespace cpu

#undef ROUTINE
#define ROUTINE(name) static const bool name##_is_listed = cpu::list_routine<name>(name, #name, __FILE__)
