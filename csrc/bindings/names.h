// The enumerations of piton.h, by the names that Python gives.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "piton.h"

namespace piton {

// `names` are in the order of the enumeration.
template <class Enum>
Enum named(std::string_view name, const char* argument,
           std::initializer_list<std::string_view> names) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  std::string valid;
  for (std::string_view each : names) valid.append(" ").append(each);
  throw std::invalid_argument(argument + (" must be one of" + valid));
}

inline PitonActivation activation_named(std::string_view name) {
  return named<PitonActivation>(
      name, "activation",
      {"identity", "silu", "gelu", "gelu_tanh", "tanh", "quick_gelu", "sigmoid", "softplus"});
}

}  // namespace piton
