#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/kernels.h"
#include "weights/compressed.h"

namespace nb = nanobind;
using namespace piton;

NB_MODULE(_native, module) {
  // vLLM ends its processes without collecting their objects.
  nb::set_leak_warnings(false);

  module.attr("PANEL") = kPanel;
  module.attr("COMPRESSED_STEP_BYTES") = sizeof(CompressedStep);
  module.attr("HEADER_WORDS") = sizeof(PanelHeader) / 4;
  module.attr("ESCAPE_WORDS") = sizeof(Escape) / 4;
  module.def("instruction_sets", instruction_sets);

  nb::class_<Launcher> launcher(module, "Launcher");
  bind_kernels(launcher);
  bind_attention(launcher);
  bind_sparse(launcher);
  bind_states(launcher);
  bind_exchange(module, launcher);

  nb::class_<Runtime, Launcher> runtime(module, "Runtime");
  runtime.def(nb::init<const std::string&, int>());
  bind_packing(runtime);

  nb::class_<Program, Launcher>(module, "Program")
      .def(nb::init<Runtime&, int64_t>(), nb::keep_alive<1, 2>())
      .def("__len__", &Program::size)
      .def("run", &Program::run);
}
