// Looks up the enumerations of piton.h by the names that Python passes.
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
  const auto match = std::ranges::find(names, name);
  if (match != names.end()) return static_cast<Enum>(match - names.begin());
  std::string valid;
  for (std::string_view known : names) valid.append(" ").append(known);
  throw std::invalid_argument(argument + (" must be one of" + valid));
}

inline PitonActivation activation_named(std::string_view name) {
  return named<PitonActivation>(name, "act_fn",
                                {"identity", "silu", "gelu", "gelu_tanh", "tanh", "quick_gelu",
                                 "sigmoid", "softplus", "relu", "relu2"});
}

// The activation of MoE experts, from the arguments of `ops.moe_experts`.
inline PitonGate expert_gate_named(std::string_view name, float limit, float up_constant) {
  constexpr std::string_view kUngated = "_no_mul";
  if (name == "situ") return {PITON_SIGMOID, PITON_GATE_SOFT_CAP, limit, up_constant};
  if (name == "swiglustep") return {PITON_SILU, PITON_GATE_CLAMP_OUTPUT, limit, limit, up_constant};
  if (!name.ends_with(kUngated))
    return {activation_named(name), PITON_GATE_CLAMP_INPUT, limit, limit, up_constant};
  return {activation_named(name.substr(0, name.size() - kUngated.size())), PITON_GATE_NONE};
}

}  // namespace piton
