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
    case PITON_MINIMUM:
      return min(right, left);
    case PITON_MAXIMUM:
      return max(right, left);
    default:
      return left;
  }
}

int64_t combined(PitonIntegerOperation operation, uint64_t left, uint64_t right) {
  switch (operation) {
    case PITON_PLUS:
      return left + right;
    case PITON_AND:
      return left & right;
    case PITON_OR:
      return left | right;
    case PITON_LEFT:
      return left << right % 64;
    default:
      return int64_t(left) >> right % 64;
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
    const Floats repeated = splat(right.width == 1 ? right.element(0) : args.scalar);
    for (int64_t at = 0; at < out.width; at += kLanes) {
      const Floats other = right.width > 1 ? right.load(at) : repeated;
      out.store(at, combined(args.operation, left.load(at), other));
    }
  });
}

void integers(PitonRuntime&, const PitonIntegers& args, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t other = args.right ? args.right[row] : args.scalar;
    args.out[row] = combined(args.operation, args.left[row], other);
  }
}

}  // namespace piton::PITON_ISA
