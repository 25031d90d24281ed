// The methods for MoE layers: routing, the routed experts, and expert ids under EP.
#include "bindings/methods.h"
#include "bindings/names.h"
#include "bindings/weights.h"
#include "weights/panel.h"

namespace piton {
namespace {

// A matrix of integers whose rows may be strided.
template <class Element>
const Element* strided_integers(const Array& array, const char* name, const Shape& shape) {
  require_shape(array, name, shape);
  require_contiguous(array, name, 1);
  require(array.dtype() == nanobind::dtype<Element>(), name,
          "have dtype int" + std::to_string(8 * sizeof(Element)));
  return static_cast<const Element*>(array.data());
}

PitonMoeExperts describe_experts(const Array& out, const Array& x, const Array& topk_weights,
                                 const Array& topk_ids, const PackedWeight& gate_up,
                                 const MaybeArray& gate_up_bias, const PackedWeight& down,
                                 const MaybeArray& down_bias, int64_t num_experts,
                                 int64_t intermediate_size, PitonGate gate) {
  require(gate.activation != PITON_IDENTITY, "act_fn", "not be identity");
  const bool needs_limit = gate.form == PITON_GATE_SOFT_CAP || gate.form == PITON_GATE_CLAMP_OUTPUT;
  require(gate.limit > 0 || !needs_limit, "limit", "be positive for situ and swiglustep");
  PitonMoeExperts args{.x = input(x, "x", {kAny, kAny}), .gate = gate};
  const int64_t num_tokens = x.shape(0), hidden_size = args.x.width;
  const int64_t gate_up_size = (gate.form == PITON_GATE_NONE ? 1 : 2) * padded(intermediate_size);
  args.out = output(out, "out", {num_tokens, hidden_size});
  args.topk_weights = dense<float>(topk_weights, "topk_weights", {num_tokens, kAny});
  args.top_k = topk_weights.shape(1);
  args.topk_ids = dense<int32_t>(topk_ids, "topk_ids", {num_tokens, args.top_k});
  args.gate_up = describe_weight(gate_up, gate_up_size, hidden_size, num_experts);
  args.down = describe_weight(down, hidden_size, intermediate_size, num_experts);
  require_operand(x, "x", args.gate_up);
  require_operand(x, "x", args.down);
  args.gate_up_bias = input(gate_up_bias, "gate_up_bias", {num_experts, gate_up_size});
  args.down_bias = input(down_bias, "down_bias", {num_experts, hidden_size});
  return args;
}

}  // namespace

void bind_moe(LauncherClass& methods) {
  PITON_METHOD(moe_route, Array topk_weights, Array topk_ids, Array logits,
               MaybeArray correction_bias, int64_t top_k, int64_t num_groups, int64_t topk_groups,
               std::string_view scoring, bool renormalize, float scale, MaybeArray fixed_ids) {
    const PitonTensor router_logits = input(logits, "logits", {kAny, kAny});
    const int64_t num_tokens = logits.shape(0), num_experts = router_logits.width;
    require(0 < topk_groups && topk_groups <= num_groups && num_experts % num_groups == 0,
            "num_groups", "divide the experts, and be at least topk_groups");
    require(0 < top_k && top_k <= num_experts / num_groups * topk_groups, "top_k",
            "be within the experts of the best groups");
    const Shape shape{num_tokens, top_k};
    launcher.launch(
        piton_moe_route,
        {dense<float>(topk_weights, "topk_weights", shape),
         dense<int32_t>(topk_ids, "topk_ids", shape), router_logits,
         vector(correction_bias, "correction_bias", num_experts), top_k, num_groups, topk_groups,
         named<PitonScoring>(scoring, "scoring", {"softmax", "sigmoid", "sqrtsoftplus"}),
         renormalize, scale, fixed_ids ? dense<int32_t>(*fixed_ids, "fixed_ids", shape) : nullptr},
        num_tokens);
  };

  PITON_METHOD(moe_experts, Array out, Array x, Array topk_weights, Array topk_ids,
               PackedWeight gate_up, MaybeArray gate_up_bias, PackedWeight down,
               MaybeArray down_bias, int64_t num_experts, int64_t intermediate_size,
               std::string_view act_fn, float limit, float up_constant) {
    launcher.launch(piton_moe_experts,
                    describe_experts(out, x, topk_weights, topk_ids, gate_up, gate_up_bias, down,
                                     down_bias, num_experts, intermediate_size,
                                     expert_gate_named(act_fn, limit, up_constant)),
                    x.shape(0));
  };

  PITON_METHOD(moe_experts_with_lora, Array out, Array x, Array topk_weights, Array topk_ids,
               PackedWeight gate_up, MaybeArray gate_up_bias, PackedWeight down,
               MaybeArray down_bias, int64_t num_experts, int64_t intermediate_size,
               std::string_view act_fn, float limit, float up_constant, Array gate_up_a,
               Array gate_up_b, Array down_a, Array down_b, Array lora_ranks, Array lora_indices) {
    PitonMoeExperts args = describe_experts(out, x, topk_weights, topk_ids, gate_up, gate_up_bias,
                                            down, down_bias, num_experts, intermediate_size,
                                            expert_gate_named(act_fn, limit, up_constant));
    const int64_t num_tokens = x.shape(0), hidden_size = args.x.width;
    const auto matrices = [&](const Array& array, const char* name, const Shape& shape) {
      require_dtype(array, name, args.x.dtype);
      return input(array, name, shape);
    };
    PitonExpertLora& lora = args.lora;
    lora.down_b = matrices(down_b, "down_b", {kAny, kAny, hidden_size});
    const int64_t count = down_b.shape(0), max_rank = lora.down_b.num_heads;
    require(count % num_experts == 0 && max_rank % 8 == 0, "down_b",
            "have a multiple of 8 rows for each adapter and expert");
    const int64_t num_slices = args.gate.form == PITON_GATE_NONE ? 1 : 2;
    lora.down_a = matrices(down_a, "down_a", {count, max_rank, intermediate_size});
    lora.gate_up_a = matrices(gate_up_a, "gate_up_a", {count, num_slices * max_rank, hidden_size});
    lora.gate_up_b = matrices(gate_up_b, "gate_up_b", {count, max_rank, args.gate_up.n});
    lora.lora_ranks = dense<int32_t>(lora_ranks, "lora_ranks", {count});
    lora.lora_indices = dense<int32_t>(lora_indices, "lora_indices", {num_tokens});
    lora.num_adapters = count / num_experts;
    launcher.launch(piton_moe_experts, args, num_tokens);
  };

  PITON_METHOD(map_experts, Array out, Array topk_ids, Array table, MaybeArray replica_keys,
               MaybeArray load) {
    PitonMapExperts args{.topk_ids = strided_integers<int32_t>(topk_ids, "topk_ids", {kAny, kAny}),
                         .table = dense<int32_t>(table, "table", {kAny, kAny})};
    const int64_t num_tokens = topk_ids.shape(0);
    args.top_k = topk_ids.shape(1);
    args.num_experts = table.shape(0);
    args.num_replicas = table.shape(1);
    require(args.num_replicas > 0, "table", "have a column");
    args.out = dense<int32_t>(out, "out", {num_tokens, args.top_k});
    args.ids_stride = topk_ids.stride(0);
    if (replica_keys) {
      args.replica_keys = strided_integers<int64_t>(*replica_keys, "replica_keys", {num_tokens, 1});
      args.key_stride = replica_keys->stride(0);
    }
    if (load) args.load = dense<int64_t>(*load, "load", {args.num_experts});
    launcher.launch(piton_map_experts, args, num_tokens);
  };
}

}  // namespace piton
