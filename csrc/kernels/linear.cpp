// Linear layers: out [M, N] = x [M, K] W^T + bias, optionally through a gated activation. M is the
// number of tokens.
#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

void linear(PitonRuntime& runtime, const PitonLinear& args, int64_t num_tokens) {
  const GemmProblem problem{.rows = num_tokens, .out = args.out, .x = args.x, .bias = args.bias};
  gemm(runtime, args.weight, {&problem, 1}, {.activation = args.gate});
}

void linear_by_head(PitonRuntime& runtime, const PitonLinearByHead& args, int64_t num_tokens) {
  gemm_by_head(runtime, args.weight, 0, args.out, args.x, num_tokens);
}

}  // namespace piton::PITON_ISA
