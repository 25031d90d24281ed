// Pools a run of cached entries into one, with a softmax of their scores for each channel.
#include <vector>

#include "kernels/kernels.h"
#include "kernels/kv_cache_rows.h"

namespace piton::PITON_ISA {
namespace {

struct Member {
  Row values, scores, bias;
};

std::vector<Member> members_of(const PitonCompress& args, int64_t row) {
  const int64_t length = args.entries.lengths[row], width = args.out.width;
  const int64_t turns = args.bias.width / width, first = length - turns * args.ratio;
  std::vector<Member> members;
  for (int64_t entry = std::max<int64_t>(first, 0); entry < length; ++entry) {
    const auto [block, offset] = place_of(args.cache, args.entries, row, entry);
    const Row both(CachedToken(args.cache, block, 0, offset).address(kKeys), args.cache.type,
                   args.cache.key_width);
    const int64_t at = (entry - first) / args.ratio * width;
    members.push_back({both.part(at, width), both.part(args.bias.width + at, width),
                       Row(args.bias, entry % args.ratio).part(at, width)});
  }
  return members;
}

Floats pooled(const std::vector<Member>& members, int64_t at) {
  Floats peak = splat(-kInfinity), total{}, sum{};
  for (const Member& each : members) peak = max(each.scores.load(at) + each.bias.load(at), peak);
  for (const Member& each : members) {
    const Floats weight = exp(each.scores.load(at) + each.bias.load(at) - peak);
    total += weight;
    sum = fma(weight, each.values.load(at), sum);
  }
  return sum / total;
}

}  // namespace

void compress(PitonRuntime& runtime, const PitonCompress& args, int64_t rows) {
  for_each_head(runtime, args.out, rows, [&](int64_t row, int64_t) {
    const bool ends_run = args.entries.lengths[row] % args.ratio == 0;
    const auto members = ends_run ? members_of(args, row) : std::vector<Member>();
    const Row out(args.out, row);
    for (int64_t at = 0; at < out.width; at += kLanes) {
      out.store(at, members.empty() ? Floats{} : pooled(members, at));
    }
  });
}

}  // namespace piton::PITON_ISA
