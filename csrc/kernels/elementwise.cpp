// Activations and elementwise arithmetic. The arithmetic gives torch's bits: it is computed in
// float32 and rounded once.
#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/row.h"
#include "kernels/token_ops.h"

namespace piton::PITON_ISA {
namespace {

PITON_INLINE Floats apply_operation(PitonOperation operation, Floats left, Floats right) {
  switch (operation) {
    case PITON_ADD:
      return left + right;
    case PITON_SUBTRACT:
      return left - right;
    case PITON_MULTIPLY:
      return left * right;
    case PITON_DIVIDE:
      return left / right;
    case PITON_MINIMUM:
      return min(right, left);
    case PITON_MAXIMUM:
      return max(right, left);
    default:
      return left;
  }
}

int64_t apply_operation(PitonIntegerOperation operation, uint64_t left, uint64_t right) {
  switch (operation) {
    case PITON_INT_ADD:
      return left + right;
    case PITON_INT_AND:
      return left & right;
    case PITON_INT_OR:
      return left | right;
    case PITON_INT_SHIFT_LEFT:
      return left << right % 64;
    default:
      return int64_t(left) >> right % 64;
  }
}

}  // namespace

void compute_head(const PitonActivate& args, int64_t token, int64_t head) {
  const Row out(args.out, token, head), x(args.x, token, head), up(args.up, token, head);
  for (int64_t at = 0; at < out.width; at += kLanes) {
    const Floats value = apply_activation(args.activation, x.load(at));
    out.store(at, up ? value * up.load(at) : value);
  }
}

void compute_head(const PitonElementwise& args, int64_t token, int64_t head) {
  const Row out(args.out, token, head), left(args.left, token, head),
      right(args.right, token, head);
  if (args.operation == PITON_COPY && out.dtype == left.dtype) {
    std::memmove(out.data, left.data, out.width * size_of(out.dtype));
    return;
  }
  const Floats repeated = splat(right.width == 1 ? right.element(0) : args.scalar);
  for (int64_t at = 0; at < out.width; at += kLanes) {
    const Floats other = right.width > 1 ? right.load(at) : repeated;
    out.store(at, apply_operation(args.operation, left.load(at), other));
  }
}

void activate(PitonRuntime& runtime, const PitonActivate& args, int64_t num_tokens) {
  for_each_head(runtime, args.out, num_tokens,
                [&](int64_t token, int64_t head) { compute_head(args, token, head); });
}

void elementwise(PitonRuntime& runtime, const PitonElementwise& args, int64_t num_tokens) {
  for_each_head(runtime, args.out, num_tokens,
                [&](int64_t token, int64_t head) { compute_head(args, token, head); });
}

void integer_elementwise(PitonRuntime&, const PitonIntegerElementwise& args, int64_t num_tokens) {
  for (int64_t token = 0; token < num_tokens; ++token) {
    const int64_t other = args.right ? args.right[token] : args.scalar;
    args.out[token] = apply_operation(args.operation, args.left[token], other);
  }
}

}  // namespace piton::PITON_ISA
