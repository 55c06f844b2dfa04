#pragma once

#include <initializer_list>
#include <utility>

#include "core/base.hpp"

namespace warpsmith::ffi {

/// An option that crosses as a string. `what` names it in the error for any other string.
template <class Enum>
Enum to_choice(std::string_view what, std::string_view given,
               std::initializer_list<std::pair<std::string_view, Enum>> choices) {
  for (const auto& [name, value] : choices) {
    if (name == given) return value;
  }
  std::string names;
  for (const auto& choice : choices) {
    if (!names.empty()) names += &choice == choices.end() - 1 ? " or " : ", ";
    names += concat("'", choice.first, "'");
  }
  fail(ErrorKind::kValue, what, " is '", given, "', expected ", names);
}

}  // namespace warpsmith::ffi
