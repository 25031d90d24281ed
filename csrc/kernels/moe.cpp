// The routed experts of an MoE layer, on x [num_tokens, hidden_size].
//
// The (token, expert) pairs are sorted by expert. An expert's M pairs go through two GEMMs: gate_up
// with N = 2 * intermediate_size and K = hidden_size, then down with N = hidden_size and K =
// intermediate_size. They go in waves that stay in the CPU cache between the two. A token's experts
// are added in the order of their ids, whatever else is in the batch.
#include <numeric>
#include <vector>

#include "kernels/functions.h"
#include "kernels/gemm.h"
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

// A wave has at least so many pairs, and more if the threads' CPU caches hold them.
constexpr int64_t kMinWavePairs = 2 * kSlabRows, kWaveBytesPerThread = 2 << 20;
// These bound the float32 sums [num_tokens, hidden_size]. A larger step runs in several parts.
constexpr int64_t kMaxAccumulatedFloats = 8 << 20, kAccumulatedFloatsPerThread = 256 << 10;
constexpr int64_t kStripColumns = 1024;

class Experts {
 public:
  Experts(PitonRuntime& runtime, const PitonMoeExperts& args, Range tokens)
      : runtime_(runtime),
        args_(args),
        tokens_(tokens),
        padded_hidden_size_(padded(args.out.width)),
        max_wave_size_(
            std::max(kMinWavePairs, runtime.pool.threads() * kWaveBytesPerThread / pair_bytes())) {
    sort_by_expert();
    const int64_t num_pairs = sorted_tokens_.size();
    // The waves are about equal, since a small last one would have too few tasks.
    if (num_pairs > max_wave_size_) {
      const int64_t even = ceil_div(num_pairs, ceil_div(num_pairs, max_wave_size_ - kSlabRows));
      max_wave_size_ = even + kSlabRows;
    }
    const int64_t wave = std::min(max_wave_size_, num_pairs);
    const int64_t floats = (tokens.size() + wave) * padded_hidden_size_ + wave * args.down.k;
    const int64_t lora_floats = has_lora() ? wave * (args.gate_up.n + args.x.width) : 0;
    float* memory = runtime.staging.take<float>(floats + lora_floats);
    if (has_lora()) {
      lora_biases_ = rows_at(memory + floats, PITON_FLOAT32, 1, args.gate_up.n);
      lora_inputs_ =
          rows_at(memory + floats + wave * args.gate_up.n, args.x.dtype, 1, args.x.width);
    }
    sums_ = memory;
    results_ = rows_at(memory + tokens.size() * padded_hidden_size_, PITON_FLOAT32, 1,
                       padded_hidden_size_);
    intermediate_ = rows_at(memory + (tokens.size() + wave) * padded_hidden_size_, args.x.dtype, 1,
                            args.down.k);
  }

  void run() {
    for (int64_t expert = 0; expert < args_.down.num_matrices; ++expert) {
      const int64_t count = starts_[expert + 1] - starts_[expert];
      const int64_t slabs = ceil_div(count, kSlabRows);
      for (int64_t slab = 0; slab < slabs; ++slab)
        add_to_wave(expert, Range(count, slabs, slab).size());
    }
    wave_size_ > 0 ? run_wave() : add_results();
  }

 private:
  struct Pair {
    int32_t position;  // Among all pairs, sorted by expert.
    float weight;
  };

  bool has_lora() const { return args_.lora.lora_indices; }

  // About what a wave holds for each pair: both GEMMs' packed inputs, and their outputs.
  int64_t pair_bytes() const { return 6 * padded_hidden_size_ + 4 * args_.down.k; }

  // Returns an expert's row of a bias, for all rows of a GEMM.
  static PitonTensor bias_of(const PitonTensor& biases, int64_t expert) {
    PitonTensor bias = starting_at(biases, expert);
    bias.row_stride = 0;
    return bias;
  }

  void sort_by_expert() {
    const int64_t top_k = args_.top_k, first = tokens_.begin * top_k;
    const std::span ids(args_.topk_ids + first, tokens_.size() * top_k);
    starts_.assign(args_.down.num_matrices + 1, 0);
    for (const int32_t id : ids) starts_[id + 1] += id >= 0;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    sorted_tokens_.resize(starts_.back());
    num_pairs_.resize(tokens_.size());
    pairs_ = std::make_unique_for_overwrite<Pair[]>(ids.size());
    std::vector<int32_t> next = starts_;
    for (int64_t token = 0; token < tokens_.size(); ++token) {
      Pair* pair = &pairs_[token * top_k];
      for (int64_t i = token * top_k; i < (token + 1) * top_k; ++i) {
        if (ids[i] < 0) continue;
        const int32_t position = next[ids[i]]++;
        sorted_tokens_[position] = tokens_.begin + token;
        *pair++ = {position, args_.topk_weights[first + i]};
      }
      num_pairs_[token] = pair - &pairs_[token * top_k];
    }
    for_each_index(runtime_, tokens_.size(), 32 * top_k, [&](int64_t token, int) {
      std::ranges::sort(pairs_of(token), {}, &Pair::position);
    });
  }

  std::span<Pair> pairs_of(int64_t token) const {
    return {&pairs_[token * args_.top_k], size_t(num_pairs_[token])};
  }

  // Adds the next `count` pairs, all of one expert, to the wave.
  void add_to_wave(int64_t expert, int64_t count) {
    if (wave_size_ + count > max_wave_size_) run_wave();
    const PitonTensor intermediate = starting_at(intermediate_, wave_size_);
    gate_up_problems_.push_back({expert, count, intermediate, args_.x,
                                 bias_of(args_.gate_up_bias, expert),
                                 sorted_tokens_.data() + done_ + wave_size_});
    down_problems_.push_back({expert, count, starting_at(results_, wave_size_), intermediate,
                              bias_of(args_.down_bias, expert)});
    wave_size_ += count;
  }

  // Returns the index of the LoRA matrices for each pair of the wave, or nothing if none has any.
  std::vector<int32_t> wave_adapters() const {
    if (!has_lora()) return {};
    std::vector<int32_t> indices;
    bool is_adapted = false;
    for (const GemmProblem& problem : gate_up_problems_) {
      for (int64_t row = 0; row < problem.rows; ++row) {
        const int64_t adapter = args_.lora.lora_indices[problem.row_indices[row]];
        const int64_t index = adapter * args_.down.num_matrices + problem.matrix;
        indices.push_back(adapter >= 0 && args_.lora.lora_ranks[index] > 0 ? index : -1);
        is_adapted |= indices.back() >= 0;
      }
    }
    return is_adapted ? indices : std::vector<int32_t>();
  }

  void add_lora(PitonTensor out, const PitonTensor& x, const PitonTensor& a, const PitonTensor& b,
                int32_t num_slices, const std::vector<int32_t>& adapters) const {
    const int32_t n = out.width = b.width, bounds[] = {0, n / num_slices, n};
    const int64_t count = args_.lora.num_adapters * args_.down.num_matrices;
    apply_lora(
        runtime_,
        {out, out, x, a, b, adapters.data(), args_.lora.lora_ranks, bounds, count, num_slices},
        wave_size_);
  }

  // The update must precede the activation, so it enters the GEMM as a bias for each pair.
  void add_gate_up_lora(const std::vector<int32_t>& adapters) {
    int64_t pair = 0;
    for (GemmProblem& problem : gate_up_problems_) {
      const Row bias = problem.bias.data ? Row(problem.bias) : kZeros;
      problem.bias = starting_at(lora_biases_, pair);
      for (int64_t row = 0; row < problem.rows; ++row, ++pair) {
        copy(bias, Row(lora_biases_, pair));
        copy(Row(args_.x, problem.row_indices[row]), Row(lora_inputs_, pair));
      }
    }
    add_lora(lora_biases_, lora_inputs_, args_.lora.gate_up_a, args_.lora.gate_up_b,
             1 + has_gate_projection(args_.gate), adapters);
  }

  void run_wave() {
    const std::vector<int32_t> adapters = wave_adapters();
    if (!adapters.empty()) add_gate_up_lora(adapters);
    gemm(runtime_, args_.gate_up, gate_up_problems_, args_.gate);
    gemm(runtime_, args_.down, down_problems_);
    if (!adapters.empty())
      add_lora(results_, intermediate_, args_.lora.down_a, args_.lora.down_b, 1, adapters);
    add_results();
    done_ += std::exchange(wave_size_, 0);
    gate_up_problems_.clear();
    down_problems_.clear();
  }

  // Adds the wave's results to their tokens' sums.
  void add_results() const {
    const int64_t strips = ceil_div(padded_hidden_size_, kStripColumns);
    const int64_t count = tokens_.size() * strips;
    const int64_t elements =
        ceil_div(std::max(wave_size_, int64_t{1}) * padded_hidden_size_, count);
    for_each_index(runtime_, count, elements, [&](int64_t index, int) {
      const int64_t begin = index % strips * kStripColumns;
      add_results_of(index / strips, begin, std::min(begin + kStripColumns, padded_hidden_size_));
    });
  }

  // A token's first pair starts its sums, and its last one writes them to `out`. The first wave
  // writes zeros for a token that has no pair.
  void add_results_of(int64_t token, int64_t begin, int64_t end) const {
    const Pair *all = pairs_of(token).data(), *all_end = all + num_pairs_[token];
    const Pair *first = all, *last;
    while (first != all_end && first->position < done_) ++first;
    for (last = first; last != all_end && last->position < done_ + wave_size_;) ++last;
    if (first == last && (all != all_end || done_ > 0)) return;
    float* sums = sums_ + token * padded_hidden_size_;
    const float* results = static_cast<const float*>(results_.data);
    const Row out(args_.out, tokens_.begin + token);
    for (int64_t at = begin; at < end; at += kLanes) {
      Floats sum = first == all ? Floats{} : load(sums + at);
      for (const Pair* pair = first; pair != last; ++pair) {
        const Floats result = load(results + (pair->position - done_) * padded_hidden_size_ + at);
        sum = fma(result, splat(pair->weight), sum);
      }
      last == all_end ? out.store(at, sum) : store(sums + at, sum);
    }
  }

  PitonRuntime& runtime_;
  const PitonMoeExperts& args_;
  const Range tokens_;
  const int64_t padded_hidden_size_;
  int64_t max_wave_size_;
  std::vector<int32_t> starts_, sorted_tokens_;
  // For each token, how many pairs it has, and in [num_tokens, top_k] those pairs by position.
  std::vector<int32_t> num_pairs_;
  std::unique_ptr<Pair[]> pairs_;

  float* sums_;
  PitonTensor intermediate_, results_, lora_biases_, lora_inputs_;
  std::vector<GemmProblem> gate_up_problems_, down_problems_;
  int64_t done_ = 0, wave_size_ = 0;
};

}  // namespace

void moe_experts(PitonRuntime& runtime, const PitonMoeExperts& args, int64_t num_tokens) {
  const int64_t max_floats =
      std::max(kMaxAccumulatedFloats, runtime.pool.threads() * kAccumulatedFloatsPerThread);
  const int64_t parts = std::min(num_tokens, ceil_div(num_tokens * args.out.width, max_floats));
  for (int64_t part = 0; part < parts; ++part)
    Experts(runtime, args, {num_tokens, parts, part}).run();
}

}  // namespace piton::PITON_ISA
