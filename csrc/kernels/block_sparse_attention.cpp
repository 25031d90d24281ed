// Block-sparse attention, as paged attention in which each token is a request of its own, and each
// of its KV heads has a block table of the blocks that it has selected.
#include <numeric>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

void block_sparse_attention(PitonRuntime& runtime, const PitonBlockSparseAttention& args,
                            int64_t num_tokens) {
  const int64_t num_heads = args.cache.num_heads;
  const int64_t per_block = args.block_size / args.cache.block_size, width = args.top_k * per_block;
  std::vector<int32_t> starts(num_tokens + 1), tables(num_tokens * num_heads * width);
  std::iota(starts.begin(), starts.end(), 0);
  for (int64_t row = 0; row < num_tokens * num_heads; ++row) {
    const int64_t token = row / num_heads;
    const int32_t* blocks = args.block_table + args.req_indices[token] * args.block_table_stride;
    const int32_t* selected = args.topk_blocks + row * args.top_k;
    int32_t* table = &tables[row * width];
    for (int64_t left = ceil_div(args.num_keys[token], args.cache.block_size); left > 0;
         left -= per_block) {
      table = std::copy_n(blocks + *selected++ * per_block, std::min(left, per_block), table);
    }
  }
  paged_attention(runtime,
                  {.out = args.out,
                   .query = args.query,
                   .cache = args.cache,
                   .batch = {.query_start_loc = starts.data(),
                             .seq_lens = args.num_keys,
                             .block_table = tables.data(),
                             .num_reqs = num_tokens,
                             .block_table_stride = num_heads * width,
                             .causal = true,
                             .kv_head_stride = width},
                   .scale = args.scale},
                  num_tokens);
}

}  // namespace piton::PITON_ISA
