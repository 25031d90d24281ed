// What Python sees of the thread pool: its NUMA nodes, its traces, and running on torch's threads.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/methods.h"
#include "weights/placement.h"

namespace piton {

void bind_threads(nanobind::module_& module, nanobind::class_<Runtime, Launcher>& runtime) {
  namespace nb = nanobind;
  using namespace nb::literals;
  module.attr("MAX_MISSES") = ThreadPool::kMaxMisses;
  module.def("has_stripe_per_half", has_stripe_per_half, "num_matrices"_a, "matrix_bytes"_a,
             "num_nodes"_a);
  nb::class_<Node>(module, "Node", "A NUMA node's number of threads, and the CPUs to pin them to.")
      .def(nb::init<int, std::vector<int>>(), "num_threads"_a, "cpus"_a);
  nb::class_<Trace::TimedJob>(module, "TimedJob")
      .def_ro("bytes", &Trace::TimedJob::bytes)
      .def_ro("shares", &Trace::TimedJob::shares)
      .def_ro("seconds", &Trace::TimedJob::seconds);
  nb::class_<Trace::TimedCall>(module, "TimedCall")
      .def_ro("kernel", &Trace::TimedCall::kernel)
      .def_ro("serial_seconds", &Trace::TimedCall::serial_seconds)
      .def_ro("jobs", &Trace::TimedCall::jobs);

  const auto set_team = [](Runtime& self, uintptr_t address) {
    self.exclusively([&](PitonRuntime& locked) {
      locked.pool.set_team(reinterpret_cast<ThreadPool::Team>(address));
    });
  };
  runtime
      .def(nb::init<const std::string&, int, const std::vector<Node>&>(), "instruction_set"_a,
           "num_threads"_a, "nodes"_a = std::vector<Node>())
      .def("set_team", set_team, "address"_a,
           "Run jobs through the GOMP_parallel at `address`, or with 0 on the pool's own threads.")
      .def("start_trace", &Runtime::start_trace, "num_threads"_a)
      .def("finish_trace", &Runtime::finish_trace);
}

}  // namespace piton
