// Consecutive norms, activations and elementwise arithmetic as one job. That saves their barriers,
// and a token's rows stay in its thread's CPU cache from one op to the next.
#include <span>

#include "kernels/kernels.h"
#include "kernels/row.h"
#include "kernels/token_ops.h"

namespace piton::PITON_ISA {
namespace {

template <class Body>
auto with_args(const PitonTokenOp& op, const Body& body) {
  if (op.kind == PITON_OP_NORM) return body(op.norm);
  return op.kind == PITON_OP_ACTIVATE ? body(op.activate) : body(op.elementwise);
}

}  // namespace

void token_chain(PitonRuntime& runtime, const PitonTokenChain& chain, int64_t num_tokens) {
  const std::span ops(chain.ops, chain.num_ops);
  int64_t elements = 0;
  for (const PitonTokenOp& op : ops) {
    elements += with_args(op, [](const auto& args) { return args.out.num_heads * args.out.width; });
  }
  for_each_index(runtime, num_tokens, elements, [&](int64_t token, int) {
    for (const PitonTokenOp& op : ops) {
      with_args(op, [&](const auto& args) {
        for (int64_t head = 0; head < args.out.num_heads; ++head) compute_head(args, token, head);
      });
    }
  });
}

}  // namespace piton::PITON_ISA
