// Samples a token from each row of float32 logits [num_logits, vocab_size], with temperature,
// min-p, top-k and top-p, and without sorting.
//
// Top-k and top-p each become a threshold on the unnormalized probabilities, found by bisection. Of
// the tokens at or above it, the one with the highest probability over exponential noise wins, as
// ops/sampling.py defines.
//
// The passes over the vocabulary run in blocks, which also drop the tokens that cannot make the
// cut. Only the bisection among the rest stays on one thread for each row.
#include <bit>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/functions.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr float kHighest = std::numeric_limits<float>::max();
// Changing it changes the last bits of top-p's sums.
constexpr int64_t kBlockTokens = 8192;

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

// The best token of a block, by its logit or by its score in the race.
struct Best {
  float value;
  int64_t token;
};

// What the phases find out about one block of a row.
struct Block {
  Best peak, winner;
  int64_t num_candidates;
  float mass;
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

  // The lowest token wins a tie.
  Best winner(const ExponentialNoise& noise, int32_t left_out = -1) const {
    Floats best{};
    Ints best_tokens{};
    for (int64_t at = 0; at < size; at += kLanes) {
      const Ints token = read<Ints>(tokens + at);
      const Floats score = token == left_out ? 0 : load(weights + at) / noise.of(token);
      best_tokens = score > best ? token : best_tokens;
      best = max(score, best);
    }
    const float best_score = max_of(best);
    const auto lower = [](Ints a, Ints b) { return a < b ? a : b; };
    return {best_score, reduce(best == best_score ? best_tokens : INT32_MAX, lower)};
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

// The three phases for one row. Each must be complete for all blocks before the next begins.
class RowSampler {
 public:
  // `memory` has room for the candidates.
  RowSampler(const PitonSample& args, int64_t row, float* memory, std::span<Block> blocks)
      : args_(args),
        row_(row),
        logits_(args.logits, row),
        size_(ceil_div(logits_.width, kLanes) * kLanes),
        memory_(memory),
        blocks_(blocks) {}

  // A block's peak is NaN if any of its logits is.
  void find_peak(int64_t block) const {
    const Range tokens = tokens_of(block);
    Floats highest = splat(-kInfinity);
    Ints invalid{};
    for (int64_t at = tokens.begin; at < tokens.end; at += kLanes) {
      const Floats values = logits_at(logits_, at);
      highest = max(values, highest);
      invalid |= values != values;
    }
    blocks_[block].peak = {any(invalid) ? NAN : max_of(highest), tokens.begin};
  }

  void weigh(int64_t block) const {
    if (!is_valid() || is_greedy()) return;
    const Range tokens = tokens_of(block);
    Candidates candidates = candidates_of(tokens);
    const float peak = best(&Block::peak).value, min_p = std::min(args_.min_p[row_], 1.f);
    const float temperature = std::min(args_.temperature[row_], kHighest);
    for (int64_t at = 0; at < candidates.size; at += kLanes) {
      const Floats weight = exp((logits_at(logits_, tokens.begin + at) - peak) / temperature);
      store(candidates.weights + at, weight < min_p ? 0 : weight);
      write(candidates.tokens + at, lanes() + int32_t(tokens.begin + at));
    }
    if (has_top_k()) {
      keep_top_k(candidates);
    } else if (has_top_p()) {
      blocks_[block].mass = candidates.tally(Candidates::kMinWeight).mass;
      // The peak weighs 1, so all tokens below this have under half of the mass that top-p cuts.
      candidates.drop_below((1 - args_.top_p[row_]) / (2 * size_));
    } else {
      blocks_[block].winner = candidates.winner(noise());
    }
    blocks_[block].num_candidates = candidates.size;
  }

  int64_t choose() const {
    if (!is_valid()) return -1;
    if (is_greedy()) return choose_peak();
    if (!has_top_k() && !has_top_p()) {
      const Best winner = best(&Block::winner);
      if (args_.margins) write_margin(winner, runner_up_among_blocks(winner.token));
      return winner.token;
    }
    Candidates candidates = join_blocks();
    float mass = 0;
    if (has_top_k()) {
      keep_top_k(candidates);
      mass = candidates.tally(Candidates::kMinWeight).mass;
    } else {
      for (const Block& block : blocks_) mass += block.mass;
    }
    if (has_top_p()) {
      const float target_mass = args_.top_p[row_] * mass;
      candidates.keep_until([&](Candidates::Tally kept) { return kept.mass >= target_mass; });
    }
    const Best winner = candidates.winner(noise());
    if (args_.margins) write_margin(winner, candidates.winner(noise(), winner.token).value);
    return winner.token;
  }

 private:
  int64_t choose_peak() const {
    auto [peak, token] = best(&Block::peak);
    while (!any(logits_at(logits_, token) == peak)) token += kLanes;
    while (static_cast<const float*>(logits_.data)[token] < peak) ++token;
    if (!args_.margins) return token;
    Floats others = splat(-kInfinity);
    for (int64_t at = 0; at < size_; at += kLanes) {
      others = lanes() == int32_t(token - at) ? others : max(logits_at(logits_, at), others);
    }
    args_.margins[row_] = peak - max_of(others);
    return token;
  }

  float runner_up_among_blocks(int64_t winner) const {
    float score = candidates_of(tokens_of(winner / kBlockTokens)).winner(noise(), winner).value;
    for (const Block& block : blocks_) {
      if (block.winner.token != winner) score = std::max(score, block.winner.value);
    }
    return score;
  }

  void write_margin(Best winner, float runner_up) const {
    args_.margins[row_] = args_.temperature[row_] * std::log(winner.value / runner_up);
  }

  // Returns the first of the blocks' best peaks or winners.
  Best best(Best Block::* field) const {
    const auto value = [&](const Block& block) { return (block.*field).value; };
    return *std::ranges::max_element(blocks_, {}, value).*field;
  }

  void keep_top_k(Candidates& candidates) const {
    const int64_t top_k = args_.top_k[row_];
    if (candidates.size <= top_k) return;
    candidates.keep_until([&](Candidates::Tally kept) { return kept.count >= top_k; });
  }

  Candidates join_blocks() const {
    Candidates all = candidates_of(Range::between(0, 0));
    for (size_t block = 0; block < blocks_.size(); ++block) {
      const Candidates part = candidates_of(tokens_of(block));
      const int64_t count = blocks_[block].num_candidates;
      std::memmove(all.weights + all.size, part.weights, count * sizeof(float));
      std::memmove(all.tokens + all.size, part.tokens, count * sizeof(int32_t));
      all.size += count;
    }
    return all;
  }

  bool is_valid() const {
    const auto is_nan = [](const Block& block) { return std::isnan(block.peak.value); };
    return std::ranges::none_of(blocks_, is_nan) && best(&Block::peak).value != -kInfinity;
  }
  bool is_greedy() const { return !(args_.temperature[row_] > 0); }
  bool has_top_k() const { return 0 < args_.top_k[row_] && args_.top_k[row_] < logits_.width; }
  bool has_top_p() const { return args_.top_p[row_] < 1; }
  ExponentialNoise noise() const {
    return ExponentialNoise(args_.seeds[row_], args_.positions[row_]);
  }

  Range tokens_of(int64_t block) const {
    return Range::between(block * kBlockTokens, std::min((block + 1) * kBlockTokens, size_));
  }
  Candidates candidates_of(Range tokens) const {
    return {memory_ + tokens.begin, reinterpret_cast<int32_t*>(memory_ + size_) + tokens.begin,
            tokens.size()};
  }

  const PitonSample& args_;
  const int64_t row_;
  const Row logits_;
  const int64_t size_;
  float* const memory_;
  const std::span<Block> blocks_;
};

}  // namespace

void sample(PitonRuntime& runtime, const PitonSample& args, int64_t num_logits) {
  ThreadPool& pool = runtime.pool;
  const int64_t floats = 2 * padded(args.logits.width);
  float* scratch =
      runtime.scratch.take<float>(std::min<int64_t>(pool.threads(), num_logits) * floats);
  const int64_t blocks = ceil_div(args.logits.width, kBlockTokens);
  std::vector<Block> results(std::min<int64_t>(pool.threads(), num_logits) * blocks);
  const auto sampler_in = [&](int64_t slot, int64_t row) {
    return RowSampler(args, row, scratch + slot * floats,
                      std::span(results).subspan(slot * blocks, blocks));
  };
  if (num_logits >= pool.threads()) {
    return pool.run(num_logits, [&](int64_t row, int thread) {
      const RowSampler sampler = sampler_in(thread, row);
      for (int64_t block = 0; block < blocks; ++block) sampler.find_peak(block);
      for (int64_t block = 0; block < blocks; ++block) sampler.weigh(block);
      args.token_ids[row] = sampler.choose();
    });
  }
  const auto sampler = [&](int64_t row) { return sampler_in(row, row); };
  pool.run(num_logits * blocks,
           [&](int64_t task, int) { sampler(task / blocks).find_peak(task % blocks); });
  if (std::any_of(args.temperature, args.temperature + num_logits, [](float x) { return x > 0; })) {
    pool.run(num_logits * blocks,
             [&](int64_t task, int) { sampler(task / blocks).weigh(task % blocks); });
  }
  pool.run(num_logits, [&](int64_t row, int) { args.token_ids[row] = sampler(row).choose(); });
}

}  // namespace piton::PITON_ISA
