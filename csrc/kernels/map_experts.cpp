// Maps expert ids [num_tokens, top_k] through a table: from logical to physical experts for EPLB,
// or from global to local ones for EP.
#include "kernels/kernels.h"

namespace piton::PITON_ISA {

void map_experts(PitonRuntime&, const PitonMapExperts& args, int64_t num_tokens) {
  for (int64_t token = 0; token < num_tokens; ++token) {
    const int64_t key = args.replica_keys ? args.replica_keys[token * args.key_stride] : 0;
    int32_t* out = args.out + token * args.top_k;
    for (int64_t i = 0; i < args.top_k; ++i) {
      const int32_t expert = key < 0 ? -1 : args.topk_ids[token * args.ids_stride + i];
      out[i] = expert < 0 ? -1 : args.table[expert * args.num_replicas + key % args.num_replicas];
      if (args.load && expert >= 0) ++args.load[expert];
    }
  }
}

}  // namespace piton::PITON_ISA
