// Samples a token from each row of float32 logits [num_logits, vocab_size], with temperature,
// min-p, top-k and top-p, and without sorting.
//
// Top-k and top-p each become a threshold on the unnormalized probabilities, found by bisection. Of
// the tokens at or above it, the one with the highest probability over exponential noise wins, as
// ops/sampling.py defines.
#include <bit>

#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr float kHighest = std::numeric_limits<float>::max();

template <class Word>
PITON_INLINE Word hash(Word x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Exponentially distributed noise for each token id, as a hash of the seed and the position.
class ExponentialNoise {
 public:
  ExponentialNoise(uint64_t seed, uint32_t position) {
    const uint32_t low = hash(uint32_t(seed) + 0x9e3779b9u);
    const uint32_t high = hash(uint32_t(seed >> 32) ^ low);
    inner_ = hash(low ^ hash(position + high));
    outer_ = hash(high + inner_);
  }

  PITON_INLINE Floats of(Ints tokens) const {
    const Words bits = hash(hash(Words(tokens) + inner_) ^ outer_);
    const Floats uniform = min((to_floats(Ints(bits >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
    // -log(1 - u). Small values decide the winner, and 1 - u would round them away.
    return uniform < 0.25f ? log_ratio(uniform / (2 - uniform)) : -log(1 - uniform);
  }

 private:
  uint32_t inner_, outer_;
};

// Unnormalized probabilities and their token ids, by ascending id, padded with zeros to whole
// vectors.
struct Candidates {
  struct Tally {
    int64_t count;
    float mass;
  };

  Tally tally(float threshold) const {
    Ints count{};
    Floats mass{};
    for (int64_t at = 0; at < size; at += kLanes) {
      const Floats weight = load(weights + at);
      count -= weight >= threshold;
      mass += weight >= threshold ? weight : 0;
    }
    return {sum_of(count), sum_of(mass)};
  }

  void drop_below(float threshold) {
    int64_t kept = 0;
    for (int64_t start = 0; start < size; start += kLanes) {
      if (!any(load(weights + start) >= threshold)) continue;
      for (int64_t at = start; at < start + kLanes; ++at) {
        weights[kept] = weights[at];
        tokens[kept] = tokens[at];
        kept += weights[at] >= threshold;
      }
    }
    for (size = kept; size % kLanes != 0; ++size) weights[size] = 0;
  }

  // Keeps the smallest set of most probable candidates that is `enough` for top-k or top-p, and all
  // that tie with its last.
  template <class Enough>
  void keep_until(const Enough& enough) {
    // Positive floats are ordered as their bits. `low` is enough, and `high` is not.
    uint32_t low = std::bit_cast<uint32_t>(kMinWeight), high = std::bit_cast<uint32_t>(1.f) + 1;
    for (int64_t above_low = size, above_high = 0; high - low > 1 && above_low - above_high > 1;) {
      const uint32_t middle = low + (high - low) / 2;
      const Tally above = tally(std::bit_cast<float>(middle));
      if (enough(above)) {
        low = middle;
        above_low = above.count;
        if (above.count < size / 4) drop_below(std::bit_cast<float>(low));
      } else {
        high = middle;
        above_high = above.count;
      }
    }
    drop_below(std::bit_cast<float>(low));
  }

  int64_t winner(const ExponentialNoise& noise) const {
    Floats best{};
    Ints best_tokens{};
    for (int64_t at = 0; at < size; at += kLanes) {
      const Ints token = read<Ints>(tokens + at);
      const Floats score = load(weights + at) / noise.of(token);
      best_tokens = score > best ? token : best_tokens;
      best = max(score, best);
    }
    const float best_score = max_of(best);
    int lane = 0;
    while (best[lane] != best_score) ++lane;
    return best_tokens[lane];
  }

  static constexpr float kMinWeight = std::numeric_limits<float>::min();

  float* weights;
  int32_t* tokens;
  int64_t size;
};

// An infinite logit counts as the highest finite one, so that it wins and makes no NaN.
PITON_INLINE Floats logits_at(Row logits, int64_t at) {
  const Floats values = min(splat(kHighest), logits.load(at));
  return lanes() < int32_t(logits.width - at) ? values : -kInfinity;
}

int64_t sample_row(const PitonSample& args, int64_t row, Candidates candidates) {
  const Row logits(args.logits, row);
  Floats highest = splat(-kInfinity);
  Ints invalid{};
  for (int64_t at = 0; at < logits.width; at += kLanes) {
    const Floats values = logits_at(logits, at);
    highest = max(values, highest);
    invalid |= values != values;
  }
  const float peak = max_of(highest);
  if (any(invalid) || peak == -kInfinity) return -1;

  const float temperature = args.temperature[row];
  if (!(temperature > 0)) {
    int64_t token = 0;
    while (!any(logits_at(logits, token) == peak)) token += kLanes;
    while (static_cast<const float*>(logits.data)[token] < peak) ++token;
    return token;
  }

  const float min_p = std::min(args.min_p[row], 1.f);
  for (int64_t at = 0; at < logits.width; at += kLanes) {
    const Floats weight = exp((logits_at(logits, at) - peak) / std::min(temperature, kHighest));
    store(candidates.weights + at, weight < min_p ? 0 : weight);
    write(candidates.tokens + at, lanes() + int32_t(at));
  }
  if (const int64_t top_k = args.top_k[row]; 0 < top_k && top_k < logits.width) {
    candidates.keep_until([&](Candidates::Tally kept) { return kept.count >= top_k; });
  }
  if (const float top_p = args.top_p[row]; top_p < 1) {
    const float target_mass = top_p * candidates.tally(Candidates::kMinWeight).mass;
    candidates.keep_until([&](Candidates::Tally kept) { return kept.mass >= target_mass; });
  }
  return candidates.winner(ExponentialNoise(args.seeds[row], args.positions[row]));
}

}  // namespace

void sample(PitonRuntime& runtime, const PitonSample& args, int64_t num_logits) {
  const int64_t size = ceil_div(args.logits.width, kLanes) * kLanes;
  float* scratch = runtime.scratch.take<float>(runtime.pool.threads() * 2 * size);
  runtime.pool.run(num_logits, [&](int64_t row, int thread) {
    float* weights = scratch + thread * 2 * size;
    int32_t* tokens = reinterpret_cast<int32_t*>(weights + size);
    args.token_ids[row] = sample_row(args, row, {weights, tokens, size});
  });
}

}  // namespace piton::PITON_ISA
