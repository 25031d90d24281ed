// Defines the Python methods of Launcher, each of which checks its tensors and launches kernels.
//
// The method for an operator of ops/ has the operator's name. It takes the operator's results, and
// then its arguments in order. That is how devices/cpu/kernels.py finds and calls it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <string>
#include <utility>
#include <vector>

#include "bindings/launcher.h"

namespace piton {

using LauncherClass = nanobind::class_<Launcher>;

// An operator's dtype argument. A method reads the dtype from the result instead.
struct TorchDtype : nanobind::object {
  static bool accepts(PyObject*) { return true; }
  NB_OBJECT_DEFAULT(TorchDtype, object, "torch.dtype", accepts)
};

// Returns {"out", "x"} for "Array out, Array x".
std::vector<std::string> parameter_names(std::string_view declaration);

struct MethodDefinition {
  template <class... Args>
  void operator=(void (*body)(Launcher&, Args...)) const {
    const std::vector<std::string> names = parameter_names(declaration);
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      methods.def(name, body, nanobind::arg(names[kIndex].c_str())...);
    }(std::index_sequence_for<Args...>());
  }

  LauncherClass& methods;
  const char *name, *declaration;
};

// PITON_METHOD(name, parameters...) { body }; adds a method to `methods`. The body sees `launcher`.
// Python and _native.pyi get the parameters' names from the same text, so they are written once.
#define PITON_METHOD(name, ...) \
  MethodDefinition{methods, #name, #__VA_ARGS__} = +[](Launcher& launcher, __VA_ARGS__)->void

void bind_kernels(LauncherClass& methods);
void bind_sampling(LauncherClass& methods);
void bind_drafting(nanobind::module_& module, LauncherClass& methods);
void bind_moe(LauncherClass& methods);
void bind_attention(LauncherClass& methods);
void bind_dsa(LauncherClass& methods);
void bind_ssm(LauncherClass& methods);
void bind_collectives(LauncherClass& methods);
void bind_threads(nanobind::module_& module, nanobind::class_<Runtime, Launcher>& runtime);
void bind_packing(nanobind::class_<Runtime, Launcher>& runtime);

}  // namespace piton
