// Activations, and arithmetic that gives torch's bits: computed in float32 and rounded once.
#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

PITON_INLINE Floats combined(PitonOperation operation, Floats left, Floats right) {
  switch (operation) {
    case PITON_ADD:
      return left + right;
    case PITON_SUBTRACT:
      return left - right;
    case PITON_MULTIPLY:
      return left * right;
    case PITON_DIVIDE:
      return left / right;
    default:
      return left;
  }
}

}  // namespace

void activate(PitonRuntime& runtime, const PitonActivate& args, int64_t rows) {
  for_each_head(runtime, args.out, rows, [&](int64_t row, int64_t head) {
    const Row out(args.out, row, head), x(args.x, row, head), up(args.up, row, head);
    for (int64_t at = 0; at < out.width; at += kLanes) {
      const Floats value = activated(args.activation, x.load(at));
      out.store(at, up ? value * up.load(at) : value);
    }
  });
}

void elementwise(PitonRuntime& runtime, const PitonElementwise& args, int64_t rows) {
  for_each_head(runtime, args.out, rows, [&](int64_t row, int64_t head) {
    const Row out(args.out, row, head), left(args.left, row, head), right(args.right, row, head);
    for (int64_t at = 0; at < out.width; at += kLanes) {
      const Floats other = right ? right.load(at) : splat(args.scalar);
      out.store(at, combined(args.operation, left.load(at), other));
    }
  });
}

}  // namespace piton::PITON_ISA
