// Chooses each row's experts from the router's logits.
#include <cmath>
#include <span>

#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

// Below any score that can be chosen, so that even a row of NaN gets distinct experts.
constexpr float kOut = -kInfinity, kLeast = std::numeric_limits<float>::lowest();

PITON_INLINE Floats unnormalised(PitonScoring scoring, Floats logits, Floats peak) {
  if (scoring == PITON_BY_SOFTMAX) return exp(logits - peak);
  if (scoring == PITON_BY_SIGMOID) return sigmoid(logits);
  Floats roots = softplus(logits);
  for (int lane = 0; lane < kLanes; ++lane) roots[lane] = std::sqrt(roots[lane]);
  return roots;
}

void score(const PitonRoute& args, Row logits, float* scores, float* ranks) {
  const auto logit = [&](int64_t at) {
    return lanes() < int32_t(logits.width - at) ? logits.load(at) : -kInfinity;
  };
  Floats peak = splat(-kInfinity), total{};
  for (int64_t at = 0; at < logits.width; at += kLanes) peak = max(logit(at), peak);
  peak = splat(max_of(peak));
  for (int64_t at = 0; at < logits.width; at += kLanes) {
    store(scores + at, unnormalised(args.scoring, logit(at), peak));
    total += load(scores + at);
  }
  const float divisor = args.scoring == PITON_BY_SOFTMAX ? sum_of(total) : 1;
  const Row correction(args.correction);
  for (int64_t at = 0; at < logits.width; at += kLanes) {
    const Floats score = load(scores + at) / divisor;
    store(scores + at, score);
    store(ranks + at, max(correction ? score + correction.load(at) : score, splat(kLeast)));
  }
}

// The first of the highest, which it takes out.
int64_t take_best(float* ranks, int64_t count) {
  float* best = std::max_element(ranks, ranks + count);
  *best = kOut;
  return best - ranks;
}

// A group ranks as its best expert, or with a correction as the sum of its best two.
void keep_best_groups(const PitonRoute& args, float* ranks, float* group_ranks) {
  const int64_t size = args.logits.width / args.groups;
  for (int64_t group = 0; group < args.groups; ++group) {
    float best = kOut, second = kOut;
    for (const float rank : std::span(ranks + group * size, size)) {
      second = std::max(second, std::min(rank, best));
      best = std::max(best, rank);
    }
    group_ranks[group] = std::max(args.correction.data && size > 1 ? best + second : best, kLeast);
  }
  for (int64_t kept = 0; kept < args.top_groups; ++kept) take_best(group_ranks, args.groups);
  for (int64_t group = 0; group < args.groups; ++group) {
    if (group_ranks[group] != kOut) std::fill_n(ranks + group * size, size, kOut);
  }
}

void route_row(const PitonRoute& args, int64_t row, float* scratch) {
  const int64_t count = args.logits.width;
  float *scores = scratch, *ranks = scores + padded(count);
  score(args, Row(args.logits, row), scores, ranks);
  if (args.top_groups < args.groups) keep_best_groups(args, ranks, ranks + padded(count));

  int32_t* experts = args.experts + row * args.top_k;
  float total = 0;
  for (int64_t nth = 0; nth < args.top_k; ++nth) {
    experts[nth] = args.given ? args.given[row * args.top_k + nth] : take_best(ranks, count);
    total += scores[experts[nth]];
  }
  const float scale = args.renormalize ? args.scale / (total + 1e-20f) : args.scale;
  for (int64_t nth = 0; nth < args.top_k; ++nth) {
    args.shares[row * args.top_k + nth] = scores[experts[nth]] * scale;
  }
}

}  // namespace

void route(PitonRuntime& runtime, const PitonRoute& args, int64_t rows) {
  constexpr int64_t kTaskRows = 16;
  const int64_t tasks = ceil_div(rows, kTaskRows), floats = 3 * padded(args.logits.width);
  float* scratch = runtime.scratch.take<float>(runtime.pool.threads() * floats);
  runtime.pool.run(tasks, [&](int64_t task, int thread) {
    const Share share(rows, tasks, task);
    for (int64_t row = share.begin; row < share.end; ++row) {
      route_row(args, row, scratch + thread * floats);
    }
  });
}

}  // namespace piton::PITON_ISA
