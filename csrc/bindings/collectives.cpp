// The entries that work between ranks.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/kernels.h"
#include "bindings/weights.h"
#include "runtime/link.h"

namespace piton {
namespace {

// [rows, width], or [rows, ranks, width], of any type.
PitonPieces pieces(const Array& array, const char* name, const PitonLink& link, int64_t rows,
                   int64_t width) {
  const bool by_rank = array.ndim() == 3;
  require_shape(array, name, by_rank ? Shape{rows, link.size, width} : Shape{rows, width});
  require_contiguous(array, name, array.ndim() - 1);
  const int64_t size = array.itemsize();
  return {array.data(), array.stride(0) * size, by_rank ? array.stride(1) * size : 0};
}

PitonExchange exchange_of(PitonLink& link, const Array& out, const Array& x) {
  require(x.ndim() > 1 && x.shape(x.ndim() - 1) > 0, "x", "have rows that are not empty");
  require(out.dtype() == x.dtype(), "out", "have the type of x");
  const int64_t rows = x.shape(0), width = x.shape(x.ndim() - 1);
  return {.link = &link,
          .in = pieces(x, "x", link, rows, width),
          .out = pieces(out, "out", link, rows, width),
          .bytes = width * static_cast<int64_t>(x.itemsize()),
          .scatters = x.ndim() == 3};
}

void ring_shift(Launcher& launcher, PitonLink& link, Array out, Array x) {
  require(x.ndim() == 2 && out.ndim() == 2, "x", "be a matrix, like out");
  PitonExchange args = exchange_of(link, out, x);
  args.ring = true;
  launcher.launch(piton_exchange, args, x.shape(0));
}

void exchange(Launcher& launcher, PitonLink& link, Array out, Array x, MaybeArray experts,
              int64_t experts_per_rank) {
  PitonExchange args = exchange_of(link, out, x);
  const int64_t rows = x.shape(0);
  args.sums = out.ndim() == 2;
  if (args.sums) args.type = float_type(x, "x");
  if (experts) {
    require(experts_per_rank > 0, "experts_per_rank", "be positive");
    args.experts = dense<int32_t>(*experts, "experts", {rows, link.size, kAny});
    args.top_k = experts->shape(2);
    args.experts_per_rank = experts_per_rank;
  }
  launcher.launch(piton_exchange, args, rows);
}

void linear_all_reduce(Launcher& launcher, PitonLink& link, Array out, Array x, Parts parts,
                       MaybeArray bias) {
  PitonLinear product{.x = input(x, "x", {kAny, kAny})};
  const int64_t rows = x.shape(0);
  product.out = output(out, "out", {rows, kAny});
  const int64_t width = product.out.width, bytes = width * out.itemsize();
  require(bytes <= PitonLink::kSlotBytes, "out", "have rows that fit in a slot");
  product.weight = weight(parts, width, product.x.width);
  product.bias = vector(bias, "bias", width);
  require_operand(x, "x", product.weight);
  launcher.launch(piton_exchange,
                  {.link = &link,
                   .out = pieces(out, "out", link, rows, width),
                   .bytes = bytes,
                   .sums = true,
                   .type = product.out.type,
                   .product = product},
                  rows);
}

void broadcast(Launcher& launcher, PitonLink& link, Array x, int64_t root) {
  require(0 <= root && root < link.size, "root", "be a rank of the group");
  // It has no rows, and an entry that is given none does nothing.
  const auto once = [](PitonRuntime* runtime, const PitonBroadcast* args, int64_t) {
    return piton_broadcast(runtime, args, 1);
  };
  launcher.launch(+once, {&link, dense<uint8_t>(x, "x", {kAny}), shape_of(x)[0], root}, 0);
}

// Its rows may lie apart.
template <class Element>
const Element* rows_of(const Array& array, const char* name, const Shape& shape) {
  require_shape(array, name, shape);
  require_contiguous(array, name, 1);
  require(array.dtype() == nanobind::dtype<Element>(), name, "have its integer type");
  return static_cast<const Element*>(array.data());
}

void assign(Launcher& launcher, Array out, Array chosen, Array table, MaybeArray keys,
            MaybeArray load) {
  PitonAssign args{.chosen = rows_of<int32_t>(chosen, "chosen", {kAny, kAny}),
                   .table = dense<int32_t>(table, "table", {kAny, kAny})};
  const int64_t rows = chosen.shape(0);
  args.top_k = chosen.shape(1);
  args.experts = table.shape(0);
  args.replicas = table.shape(1);
  require(args.replicas > 0, "table", "have a column");
  args.out = dense<int32_t>(out, "out", {rows, args.top_k});
  args.chosen_stride = chosen.stride(0);
  if (keys) {
    args.keys = rows_of<int64_t>(*keys, "keys", {rows, 1});
    args.key_stride = keys->stride(0);
  }
  if (load) args.load = dense<int64_t>(*load, "load", {args.experts});
  launcher.launch(piton_assign, args, rows);
}

}  // namespace

void bind_exchange(nanobind::module_& module, nanobind::class_<Launcher>& launcher) {
  nanobind::class_<PitonLink>(module, "Link")
      .def(nanobind::init<int, int64_t, int64_t>())
      .def_static("file_bytes", PitonLink::file_bytes);
  launcher.def("exchange", exchange)
      .def("ring_shift", ring_shift)
      .def("linear_all_reduce", linear_all_reduce)
      .def("broadcast", broadcast)
      .def("assign", assign);
}

}  // namespace piton
