// Bidirectional attention among each request's own tokens, for encoders. Keys and values
// [num_tokens, num_kv_heads, head_size] go into a temporary KV cache for paged attention, a few
// requests at a time, so that they stay in the CPU cache.
#include <numeric>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kWaveTokensPerThread = 256;

void attend_wave(PitonRuntime& runtime, const PitonDenseAttention& args,
                 const int32_t* query_start_loc, int64_t num_reqs) {
  const int64_t first_token = query_start_loc[0],
                num_tokens = query_start_loc[num_reqs] - first_token;
  std::vector<int32_t> starts{0}, seq_lens;
  for (int64_t request = 0; request < num_reqs; ++request) {
    starts.push_back(query_start_loc[request + 1] - first_token);
    seq_lens.push_back(query_start_loc[request + 1] - query_start_loc[request]);
  }

  const int64_t blocks_per_req = ceil_div(std::ranges::max(seq_lens), kPanel);
  std::vector<int32_t> block_table(num_reqs * blocks_per_req);
  std::vector<int64_t> slot_mapping(num_tokens);
  int64_t num_blocks = 0;
  for (int64_t request = 0; request < num_reqs; ++request) {
    std::iota(&block_table[request * blocks_per_req],
              &block_table[request * blocks_per_req] + blocks_per_req, num_blocks);
    std::iota(slot_mapping.begin() + starts[request], slot_mapping.begin() + starts[request + 1],
              num_blocks * kPanel);
    num_blocks += ceil_div(seq_lens[request], kPanel);
  }

  const int64_t slots_per_block = args.key.num_heads * kPanel, size = size_of(args.key.dtype);
  const int64_t keys = slots_per_block * padded(args.key.width),
                values = slots_per_block * padded(args.value.width);
  std::byte* memory = runtime.staging.take<std::byte>(num_blocks * (keys + values) * size);
  const PitonKVCache cache{.keys = memory,
                           .values = memory + keys * size,
                           .dtype = args.key.dtype,
                           .num_blocks = num_blocks,
                           .block_size = kPanel,
                           .num_heads = args.key.num_heads,
                           .key_head_size = args.key.width,
                           .value_head_size = args.value.width,
                           .key_block_stride = keys + values,
                           .value_block_stride = keys + values};
  write_kv_cache(runtime,
                 {.cache = cache,
                  .key = starting_at(args.key, first_token),
                  .value = starting_at(args.value, first_token),
                  .slot_mapping = slot_mapping.data()},
                 num_tokens);
  paged_attention(runtime,
                  {.out = starting_at(args.out, first_token),
                   .query = starting_at(args.query, first_token),
                   .cache = cache,
                   .batch = {starts.data(), seq_lens.data(), block_table.data(), num_reqs,
                             blocks_per_req, false},
                   .scale = args.scale,
                   .window = args.window,
                   .two_sided = args.window > 0},
                  num_tokens);
}

}  // namespace

void dense_attention(PitonRuntime& runtime, const PitonDenseAttention& args, int64_t num_tokens) {
  const int64_t wave_tokens = kWaveTokensPerThread * runtime.pool.threads();
  for (const int32_t *first = args.batch.query_start_loc, *end; *first < num_tokens; first = end) {
    for (end = first + 1; *end < num_tokens && *end - *first < wave_tokens;) ++end;
    attend_wave(runtime, args, first, end - first);
  }
}

}  // namespace piton::PITON_ISA
