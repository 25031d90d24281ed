// Linear layers: out [M, N] = x [M, K] W^T + bias, optionally through a gated activation. M is the
// number of tokens, and is cut into slabs.
#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

void linear(PitonRuntime& runtime, const PitonLinear& args, int64_t num_tokens) {
  const int64_t slabs = ceil_div(num_tokens, kSlabRows);
  for (int64_t slab = 0; slab < slabs; ++slab) {
    const Range tokens(num_tokens, slabs, slab);
    const GemmProblem problem{.rows = tokens.size(),
                              .out = starting_at(args.out, tokens.begin),
                              .x = starting_at(args.x, tokens.begin),
                              .bias = args.bias};
    gemm(runtime, args.weight, {&problem, 1}, {.activation = args.gate});
  }
}

void linear_by_head(PitonRuntime& runtime, const PitonLinearByHead& args, int64_t num_tokens) {
  for (int64_t token = 0; token < num_tokens; token += kSlabRows) {
    gemm_by_head(runtime, args.weight, 0, starting_at(args.out, token), starting_at(args.x, token),
                 std::min(kSlabRows, num_tokens - token));
  }
}

}  // namespace piton::PITON_ISA
