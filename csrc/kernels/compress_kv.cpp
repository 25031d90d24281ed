// DeepSeek V4's KV compression: pools a run of KV cache entries into one row of out [num_tokens,
// head_size], with a softmax of their scores for each channel.
#include <vector>

#include "kernels/kernels.h"
#include "kernels/kv_cache_rows.h"

namespace piton::PITON_ISA {
namespace {

struct Member {
  Row values, scores, bias;
};

std::vector<Member> members_of(const PitonCompressKV& args, int64_t token) {
  const int64_t length = args.contexts.context_lens[token], width = args.out.width;
  const int64_t num_runs = args.bias.width / width, first = length - num_runs * args.ratio;
  std::vector<Member> members;
  for (int64_t entry = std::max<int64_t>(first, 0); entry < length; ++entry) {
    const auto [block, offset] = locate_entry(args.cache, args.contexts, token, entry);
    const Row cached(KVCacheEntry(args.cache, block, 0, offset).address(kKeys), args.cache.dtype,
                     args.cache.key_head_size);
    const int64_t at = (entry - first) / args.ratio * width;
    members.push_back({cached.part(at, width), cached.part(args.bias.width + at, width),
                       Row(args.bias, entry % args.ratio).part(at, width)});
  }
  return members;
}

Floats pooled(const std::vector<Member>& members, int64_t at) {
  Floats peak = splat(-kInfinity), total{}, sum{};
  for (const Member& member : members)
    peak = max(member.scores.load(at) + member.bias.load(at), peak);
  for (const Member& member : members) {
    const Floats weight = exp(member.scores.load(at) + member.bias.load(at) - peak);
    total += weight;
    sum = fma(weight, member.values.load(at), sum);
  }
  return sum / total;
}

}  // namespace

void compress_kv(PitonRuntime& runtime, const PitonCompressKV& args, int64_t num_tokens) {
  for_each_head(runtime, args.out, num_tokens, [&](int64_t token, int64_t) {
    const bool ends_run = args.contexts.context_lens[token] % args.ratio == 0;
    const auto members = ends_run ? members_of(args, token) : std::vector<Member>();
    const Row out(args.out, token);
    for (int64_t at = 0; at < out.width; at += kLanes) {
      out.store(at, members.empty() ? Floats{} : pooled(members, at));
    }
  });
}

}  // namespace piton::PITON_ISA
