// MoE routing: from the router's logits [num_tokens, num_experts] to topk_weights and topk_ids
// [num_tokens, top_k], with grouped top-k and a correction bias as in DeepSeek V3.
#include <cmath>
#include <span>

#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

// kExcluded is below any priority, so that even a token with NaN logits gets distinct experts.
constexpr float kExcluded = -kInfinity, kLowest = std::numeric_limits<float>::lowest();

PITON_INLINE Floats unnormalized(PitonScoring scoring, Floats logits, Floats peak) {
  if (scoring == PITON_SCORE_SOFTMAX) return exp(logits - peak);
  if (scoring == PITON_SCORE_SIGMOID) return sigmoid(logits);
  Floats roots = softplus(logits);
  for (int lane = 0; lane < kLanes; ++lane) roots[lane] = std::sqrt(roots[lane]);
  return roots;
}

// Writes each expert's score, and its priority: the score plus the correction bias.
void score(const PitonMoeRoute& args, Row logits, float* scores, float* priorities) {
  const auto logit = [&](int64_t at) {
    return lanes() < int32_t(logits.width - at) ? logits.load(at) : -kInfinity;
  };
  Floats peak = splat(-kInfinity), total{};
  for (int64_t at = 0; at < logits.width; at += kLanes) peak = max(logit(at), peak);
  peak = splat(max_of(peak));
  for (int64_t at = 0; at < logits.width; at += kLanes) {
    store(scores + at, unnormalized(args.scoring, logit(at), peak));
    total += load(scores + at);
  }
  const float divisor = args.scoring == PITON_SCORE_SOFTMAX ? sum_of(total) : 1;
  const Row correction_bias(args.correction_bias);
  for (int64_t at = 0; at < logits.width; at += kLanes) {
    const Floats score = load(scores + at) / divisor;
    store(scores + at, score);
    store(priorities + at,
          max(correction_bias ? score + correction_bias.load(at) : score, splat(kLowest)));
  }
}

// Returns the index of the first highest priority, and excludes it from later calls.
int64_t take_best(float* priorities, int64_t num_experts) {
  Floats highest = splat(kExcluded);
  for (int64_t at = 0; at < num_experts; at += kLanes) {
    highest = max(lanes() < int32_t(num_experts - at) ? load(priorities + at) : kExcluded, highest);
  }
  const float peak = max_of(highest);
  float* best = priorities;
  while (!any(load(best) == peak)) best += kLanes;
  while (*best != peak) ++best;
  *best = kExcluded;
  return best - priorities;
}

// Excludes the experts outside the best `topk_groups`. A group's priority is that of its best
// expert, or with a correction bias the sum of its best two.
void keep_best_groups(const PitonMoeRoute& args, float* priorities, float* group_priorities) {
  const int64_t size = args.logits.width / args.num_groups;
  for (int64_t group = 0; group < args.num_groups; ++group) {
    float best = kExcluded, second = kExcluded;
    for (const float priority : std::span(priorities + group * size, size)) {
      second = std::max(second, std::min(priority, best));
      best = std::max(best, priority);
    }
    group_priorities[group] =
        std::max(args.correction_bias.data && size > 1 ? best + second : best, kLowest);
  }
  for (int64_t kept = 0; kept < args.topk_groups; ++kept)
    take_best(group_priorities, args.num_groups);
  for (int64_t group = 0; group < args.num_groups; ++group) {
    if (group_priorities[group] != kExcluded)
      std::fill_n(priorities + group * size, size, kExcluded);
  }
}

void route_token(const PitonMoeRoute& args, int64_t token, float* scratch) {
  const int64_t num_experts = args.logits.width;
  float *scores = scratch, *priorities = scores + padded(num_experts);
  score(args, Row(args.logits, token), scores, priorities);
  if (args.topk_groups < args.num_groups)
    keep_best_groups(args, priorities, priorities + padded(num_experts));

  int32_t* topk_ids = args.topk_ids + token * args.top_k;
  float total = 0;
  for (int64_t nth = 0; nth < args.top_k; ++nth) {
    topk_ids[nth] = args.fixed_ids ? args.fixed_ids[token * args.top_k + nth]
                                   : take_best(priorities, num_experts);
    total += scores[topk_ids[nth]];
  }
  const float scale = args.renormalize ? args.scale / (total + 1e-20f) : args.scale;
  for (int64_t nth = 0; nth < args.top_k; ++nth) {
    args.topk_weights[token * args.top_k + nth] = scores[topk_ids[nth]] * scale;
  }
}

}  // namespace

void moe_route(PitonRuntime& runtime, const PitonMoeRoute& args, int64_t num_tokens) {
  const int64_t floats = 3 * padded(args.logits.width);
  float* scratch = runtime.scratch.take<float>(runtime.pool.threads() * floats);
  for_each_index(
      runtime, num_tokens, (8 + args.top_k) * args.logits.width,
      [&](int64_t token, int thread) { route_token(args, token, scratch + thread * floats); });
}

}  // namespace piton::PITON_ISA
