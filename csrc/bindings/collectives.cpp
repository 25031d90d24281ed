// The methods for the collectives. Each takes the group's link before the operator's results, and
// so needs neither the group's name nor its size.
#include "bindings/methods.h"
#include "bindings/weights.h"
#include "runtime/link.h"

namespace piton {
namespace {

// [num_tokens, width] or [num_tokens, world_size, width], of any dtype.
PitonPieces describe_pieces(const Array& array, const char* name, const PitonLink& link,
                            int64_t num_tokens, int64_t width) {
  const bool by_rank = array.ndim() == 3;
  require_shape(array, name,
                by_rank ? Shape{num_tokens, link.size, width} : Shape{num_tokens, width});
  require_contiguous(array, name, array.ndim() - 1);
  const int64_t size = array.itemsize();
  return {array.data(), array.stride(0) * size, by_rank ? array.stride(1) * size : 0};
}

PitonExchange describe_exchange(PitonLink& link, const Array& out, const Array& x) {
  require(x.ndim() > 1 && x.shape(x.ndim() - 1) > 0, "x", "have rows that are not empty");
  require(out.dtype() == x.dtype(), "out", "have the dtype of x");
  const int64_t num_tokens = x.shape(0), width = x.shape(x.ndim() - 1);
  return {.link = &link,
          .in = describe_pieces(x, "x", link, num_tokens, width),
          .out = describe_pieces(out, "out", link, num_tokens, width),
          .bytes = width * static_cast<int64_t>(x.itemsize()),
          .scatters = x.ndim() == 3};
}

// The shapes select the collective. An x with a dimension for the ranks is scattered, and an `out`
// without one is a sum.
void launch_exchange(Launcher& launcher, PitonLink& link, const Array& out, const Array& x,
                     const MaybeArray& topk_ids = {}, int64_t experts_per_rank = 0) {
  PitonExchange args = describe_exchange(link, out, x);
  const int64_t num_tokens = x.shape(0);
  args.sums = out.ndim() == 2;
  if (args.sums) args.dtype = float_dtype(x, "x");
  if (topk_ids) {
    require(experts_per_rank > 0, "experts_per_rank", "be positive");
    args.topk_ids = dense<int32_t>(*topk_ids, "topk_ids", {num_tokens, link.size, kAny});
    args.top_k = topk_ids->shape(2);
    args.experts_per_rank = experts_per_rank;
  }
  launcher.launch(piton_exchange, args, num_tokens);
}

}  // namespace

void bind_collectives(LauncherClass& methods) {
  PITON_METHOD(all_reduce, PitonLink & link, Array out, Array x, std::string_view group) {
    launch_exchange(launcher, link, out, x);
  };

  PITON_METHOD(all_gather, PitonLink & link, Array out, Array x, int64_t world_size,
               std::string_view group) {
    launch_exchange(launcher, link, out, x);
  };

  PITON_METHOD(reduce_scatter, PitonLink & link, Array out, Array x, std::string_view group) {
    launch_exchange(launcher, link, out, x);
  };

  PITON_METHOD(all_to_all, PitonLink & link, Array out, Array x, std::string_view group) {
    launch_exchange(launcher, link, out, x);
  };

  PITON_METHOD(dispatch, PitonLink & link, Array out, Array x, Array topk_ids,
               int64_t experts_per_rank, std::string_view group) {
    launch_exchange(launcher, link, out, x, topk_ids, experts_per_rank);
  };

  PITON_METHOD(combine, PitonLink & link, Array out, Array x, Array topk_ids,
               int64_t experts_per_rank, std::string_view group) {
    launch_exchange(launcher, link, out, x, topk_ids, experts_per_rank);
  };

  PITON_METHOD(ring_shift, PitonLink & link, Array out, Array x, std::string_view group) {
    require(x.ndim() == 2 && out.ndim() == 2, "x", "be a matrix, like out");
    PitonExchange args = describe_exchange(link, out, x);
    args.ring = true;
    launcher.launch(piton_exchange, args, x.shape(0));
  };

  // Starting early gains nothing: the cores that would compute meanwhile are the ones that copy.
  PITON_METHOD(start_ring_shift, PitonLink & link, Array x, std::string_view group){};

  PITON_METHOD(linear_all_reduce, PitonLink & link, Array out, Array x, PackedWeight weight,
               MaybeArray bias, int64_t out_features, TorchDtype dtype, std::string_view group) {
    PitonLinear gemm{.x = input(x, "x", {kAny, kAny})};
    const int64_t num_tokens = x.shape(0), bytes = out_features * out.itemsize();
    gemm.weight = describe_weight(weight, out_features, gemm.x.width);
    gemm.out = output(out, "out", {num_tokens, out_features});
    require(bytes <= PitonLink::kSlotBytes, "out", "have rows that fit in a shared-memory slot");
    gemm.bias = vector(bias, "bias", out_features);
    require_operand(x, "x", gemm.weight);
    launcher.launch(piton_exchange,
                    {.link = &link,
                     .out = describe_pieces(out, "out", link, num_tokens, out_features),
                     .bytes = bytes,
                     .sums = true,
                     .dtype = gemm.out.dtype,
                     .gemm = gemm},
                    num_tokens);
  };

  PITON_METHOD(broadcast, PitonLink & link, Array x, int64_t root, std::string_view group) {
    require(0 <= root && root < link.size, "root", "be a rank of the group");
    // A broadcast has no tokens, and an entry point does nothing for 0 tokens.
    const auto once = [](PitonRuntime* runtime, const PitonBroadcast* args, int64_t) {
      return piton_broadcast(runtime, args, 1);
    };
    launcher.launch(+once, {&link, dense<uint8_t>(x, "x", {kAny}), shape_of(x)[0], root}, 0);
  };
}

}  // namespace piton
