// out = x W^T + bias, optionally through a gate, a slab of rows at a time.
#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

void linear(PitonRuntime& runtime, const PitonLinear& args, int64_t rows) {
  const int64_t slabs = ceil_div(rows, kSlabRows);
  for (int64_t slab = 0; slab < slabs; ++slab) {
    const Share share(rows, slabs, slab);
    const Product product{.rows = share.size(),
                          .out = starting_at(args.out, share.begin),
                          .x = starting_at(args.x, share.begin),
                          .bias = args.bias};
    multiply(runtime, args.weight, {&product, 1}, {.activation = args.gate});
  }
}

void linear_by_head(PitonRuntime& runtime, const PitonLinearByHead& args, int64_t rows) {
  for (int64_t row = 0; row < rows; row += kSlabRows) {
    multiply_heads(runtime, args.weight, 0, starting_at(args.out, row), starting_at(args.x, row),
                   std::min(kSlabRows, rows - row));
  }
}

}  // namespace piton::PITON_ISA
