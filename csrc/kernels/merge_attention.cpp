// Merges attention over disjoint sets of keys by their log-sum-exps, as context parallelism needs:
// from [num_tokens, num_parts, num_heads, head_size] to [num_tokens, num_heads, head_size].
#include <cmath>
#include <limits>

#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

void merge_attention(PitonRuntime& runtime, const PitonMergeAttention& args, int64_t num_tokens) {
  for_each_head(runtime, args.out, num_tokens, [&](int64_t token, int64_t head) {
    const float* partial_lse =
        args.partial_lse + token * args.num_parts * args.out.num_heads + head;
    const auto lse_of = [&](int64_t part) { return partial_lse[part * args.out.num_heads]; };
    // Finite, so that a token that has seen no key gets weights of 0.
    float peak = std::numeric_limits<float>::lowest(), total = 0;
    for (int64_t part = 0; part < args.num_parts; ++part) peak = std::max(peak, lse_of(part));
    for (int64_t part = 0; part < args.num_parts; ++part) total += std::exp(lse_of(part) - peak);

    constexpr int64_t kVectors = 8;
    const Row out(args.out, token, head);
    for (int64_t at = 0; at < out.width; at += kVectors * kLanes) {
      const int64_t count = std::min(kVectors, ceil_div(out.width - at, kLanes));
      Floats merged[kVectors] = {};
      for (int64_t part = 0; part < args.num_parts && total != 0; ++part) {
        const Row partial(args.partial_out, token, part * args.out.num_heads + head);
        const float weight = std::exp(lse_of(part) - peak) / total;
        for (int i = 0; i < count; ++i) merged[i] += partial.load(at + i * kLanes) * weight;
      }
      for (int i = 0; i < count; ++i) out.store(at + i * kLanes, merged[i]);
    }
    if (args.log_sum_exp.data)
      *starting_at(args.log_sum_exp, token, head).data = peak + std::log(total);
  });
}

}  // namespace piton::PITON_ISA
