// The Python module vllm_piton.devices.cpu._native.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/methods.h"
#include "runtime/instruction_sets.h"
#include "runtime/link.h"
#include "weights/compressed.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace piton;

std::vector<std::string> piton::parameter_names(std::string_view declaration) {
  std::vector<std::string> names;
  for (size_t end = 0; end < declaration.size();) {
    end = std::min(declaration.find(',', end + 1), declaration.size());
    const size_t start = declaration.rfind(' ', end) + 1;
    names.emplace_back(declaration.substr(start, end - start));
  }
  return names;
}

NB_MODULE(_native, module) {
  // vLLM ends its processes without collecting their objects.
  nb::set_leak_warnings(false);

  module.doc() = "The CPU kernels. The build generates this module's stub from csrc/bindings/.";
  module.attr("PANEL") = kPanel;
  module.attr("COMPRESSED_STEP_BYTES") = sizeof(CompressedStep);
  module.attr("HEADER_WORDS") = sizeof(PanelHeader) / 4;
  module.attr("ESCAPE_WORDS") = sizeof(Escape) / 4;
  module.def("instruction_sets", instruction_sets,
             "Return the instruction sets that were built and that this CPU has, fastest first.");
  module.def("built_instruction_sets", built_instruction_sets,
             "Return the instruction sets that were built, whether or not this CPU has them.");
  module.def("cpu_instruction_sets", cpu_instruction_sets,
             "Return the instruction sets that this CPU has, whether or not they were built.");

  nb::class_<PitonLink>(module, "Link", "One rank's end of a group's shared memory.")
      .def(nb::init<int, int64_t, int64_t>(), "fd"_a, "rank"_a, "world_size"_a)
      .def_static("file_bytes", PitonLink::file_bytes, "world_size"_a);

  LauncherClass launcher(module, "Launcher",
                         "Checks and launches kernels. A method takes results, then arguments.");
  bind_kernels(launcher);
  bind_sampling(launcher);
  bind_moe(launcher);
  bind_attention(launcher);
  bind_dsa(launcher);
  bind_ssm(launcher);
  bind_collectives(launcher);

  nb::class_<Runtime, Launcher> runtime(module, "Runtime", "Runs each call at once.");
  bind_threads(module, runtime);
  bind_packing(runtime);

  nb::class_<Program, Launcher>(module, "Program", "Records calls, to replay them with `run`.")
      .def(nb::init<Runtime&, int64_t>(), "runtime"_a, "capacity"_a, nb::keep_alive<1, 2>())
      .def("__len__", &Program::size)
      .def("run", &Program::run, "num_tokens"_a, "begin"_a, "end"_a);
  bind_drafting(module, launcher);
}
