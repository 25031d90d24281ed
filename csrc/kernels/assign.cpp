// Renumbers each row's experts through a table.
#include "kernels/kernels.h"

namespace piton::PITON_ISA {

void assign(PitonRuntime&, const PitonAssign& args, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t key = args.keys ? args.keys[row * args.key_stride] : 0;
    int32_t* out = args.out + row * args.top_k;
    for (int64_t i = 0; i < args.top_k; ++i) {
      const int32_t expert = key < 0 ? -1 : args.chosen[row * args.chosen_stride + i];
      out[i] = expert < 0 ? -1 : args.table[expert * args.replicas + key % args.replicas];
      if (args.load && expert >= 0) ++args.load[expert];
    }
  }
}

}  // namespace piton::PITON_ISA
