#pragma once

#include <nanobind/nanobind.h>

#include "bindings/launcher.h"

namespace piton {

void bind_kernels(nanobind::class_<Launcher>& launcher);
void bind_exchange(nanobind::module_& module, nanobind::class_<Launcher>& launcher);
void bind_attention(nanobind::class_<Launcher>& launcher);
void bind_sparse(nanobind::class_<Launcher>& launcher);
void bind_states(nanobind::class_<Launcher>& launcher);
void bind_packing(nanobind::class_<Runtime, Launcher>& runtime);

}  // namespace piton
