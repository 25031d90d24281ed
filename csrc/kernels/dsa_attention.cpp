// DSA (DeepSeek sparse attention): queries [num_tokens, num_heads, kv_lora_rank] attend to selected
// entries of an MLA cache. Each token becomes a request of its own, whose keys are a list of cache
// locations.
#include <numeric>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/paged_attention.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kMinWaveTokens = 64, kWaveTokensPerThread = 4;

// Lists the cache locations on this rank that `token` attends to, and returns their number.
int32_t list_locations(const PitonDsaAttention& args, int64_t token, CacheLocation* locations) {
  const int32_t interleave = args.cp_interleave, cycle = args.cp_size * interleave,
                length = args.contexts.context_lens[token];
  int32_t count = 0;
  const auto add = [&](int32_t entry) {
    if (args.cp_size > 1) {
      if (entry % cycle / interleave != args.cp_rank) return;
      entry = entry / cycle * interleave + entry % interleave;
    }
    locations[count++] = locate_entry(args.cache, args.contexts, token, entry);
  };
  if (args.topk_indices) {
    for (const int32_t entry : std::span(args.topk_indices + token * args.top_k, args.top_k)) {
      if (0 <= entry && entry < length) add(entry);
    }
    return count;
  }
  const int32_t first = args.window ? std::max<int64_t>(0, length - args.window) : 0;
  for (int32_t entry = first; entry < length; ++entry) add(entry);
  return count;
}

void attend_wave(PitonRuntime& runtime, const PitonDsaAttention& args, int64_t first,
                 int64_t num_tokens) {
  const int32_t* lengths = args.contexts.context_lens + first;
  const int64_t max_entries = args.topk_indices ? args.top_k
                              : args.window     ? args.window
                                                : *std::max_element(lengths, lengths + num_tokens);
  std::vector<CacheLocation> locations(num_tokens * max_entries + 1);
  std::vector<int32_t> starts(num_tokens + 1), counts(num_tokens);
  std::iota(starts.begin(), starts.end(), 0);
  runtime.pool.run(num_tokens, [&](int64_t token, int) {
    counts[token] = list_locations(args, first + token, &locations[token * max_entries]);
  });

  PitonTensor query = starting_at(args.query, first);
  if (args.query_rope.data) {
    const int64_t padded_latent_size = padded(query.width),
                  width = padded_latent_size + args.query_rope.width;
    query = rows_at(runtime.staging.take<float>(num_tokens * query.num_heads * width), query.dtype,
                    query.num_heads, width);
    for_each_head(runtime, query, num_tokens, [&](int64_t token, int64_t head) {
      const Row full_query(query, token, head);
      copy(Row(args.query, first + token, head), full_query.part(0, padded_latent_size));
      copy(Row(args.query_rope, first + token, head),
           full_query.part(padded_latent_size, width - padded_latent_size));
    });
  }
  latent_paged_attention(
      runtime,
      {.out = starting_at(args.out, first),
       .query = query,
       .log_sum_exp = starting_at(args.log_sum_exp, first),
       .cache = args.cache,
       .batch = {starts.data(), counts.data(), nullptr, num_tokens, max_entries, false, 0},
       .scale = args.scale,
       .sinks = args.sinks},
      num_tokens, locations.data());
}

}  // namespace

void dsa_attention(PitonRuntime& runtime, const PitonDsaAttention& args, int64_t num_tokens) {
  const int64_t wave = std::max(kMinWaveTokens, kWaveTokensPerThread * runtime.pool.threads());
  for (int64_t first = 0; first < num_tokens; first += wave) {
    attend_wave(runtime, args, first, std::min(wave, num_tokens - first));
  }
}

}  // namespace piton::PITON_ISA
