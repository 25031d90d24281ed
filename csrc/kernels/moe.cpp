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

constexpr int64_t kWavePairs = 2 * kSlabRows;
// Bounds the float32 sums [num_tokens, hidden_size]. A larger step runs in several parts.
constexpr int64_t kMaxAccumulatedFloats = 8 << 20;
constexpr int64_t kTaskColumns = 256;

class Experts {
 public:
  Experts(PitonRuntime& runtime, const PitonMoeExperts& args, Range tokens)
      : runtime_(runtime),
        args_(args),
        tokens_(tokens),
        padded_hidden_size_(padded(args.out.width)) {
    sort_by_expert();
    const int64_t wave = std::min<int64_t>(kWavePairs, sorted_tokens_.size());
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
    for_each_vector([&](int64_t token, int64_t at) { store(sum_of_token(token) + at, Floats{}); });
    for (int64_t expert = 0; expert < args_.down.num_matrices; ++expert) {
      const int64_t count = starts_[expert + 1] - starts_[expert];
      const int64_t slabs = ceil_div(count, kSlabRows);
      for (int64_t slab = 0; slab < slabs; ++slab)
        add_to_wave(expert, Range(count, slabs, slab).size());
    }
    if (wave_size_ > 0) run_wave();
    for_each_vector([&](int64_t token, int64_t at) {
      Row(args_.out, token).store(at, load(sum_of_token(token) + at));
    });
  }

 private:
  bool has_lora() const { return args_.lora.lora_indices; }

  // Returns an expert's row of a bias, for all rows of a GEMM.
  static PitonTensor bias_of(const PitonTensor& biases, int64_t expert) {
    PitonTensor bias = starting_at(biases, expert);
    bias.row_stride = 0;
    return bias;
  }

  void sort_by_expert() {
    const int64_t first = tokens_.begin * args_.top_k, end = tokens_.end * args_.top_k;
    starts_.assign(args_.down.num_matrices + 1, 0);
    for (int64_t i = first; i < end; ++i) starts_[args_.topk_ids[i] + 1] += args_.topk_ids[i] >= 0;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    sorted_tokens_.resize(starts_.back());
    sorted_weights_.resize(starts_.back());
    std::vector<int32_t> next = starts_;
    for (int64_t i = first; i < end; ++i) {
      if (args_.topk_ids[i] < 0) continue;
      const int32_t position = next[args_.topk_ids[i]]++;
      sorted_tokens_[position] = i / args_.top_k;
      sorted_weights_[position] = args_.topk_weights[i];
    }
  }

  // Adds the next `count` pairs, all of one expert, to the wave.
  void add_to_wave(int64_t expert, int64_t count) {
    if (wave_size_ + count > kWavePairs) run_wave();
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
    const int64_t tasks = wave_size_ < 16 ? 1 : ceil_div(padded_hidden_size_, kTaskColumns);
    runtime_.pool.run(tasks, [&](int64_t task, int) {
      const Range panels(padded_hidden_size_ / kPanel, tasks, task);
      for (int64_t i = 0; i < wave_size_; ++i) {
        const float* result = static_cast<float*>(results_.data) + i * padded_hidden_size_;
        float* sum = sum_of_token(sorted_tokens_[done_ + i]);
        const Floats weight = splat(sorted_weights_[done_ + i]);
        for (int64_t at = panels.begin * kPanel; at < panels.end * kPanel; at += kLanes) {
          store(sum + at, fma(load(result + at), weight, load(sum + at)));
        }
      }
    });
    done_ += std::exchange(wave_size_, 0);
    gate_up_problems_.clear();
    down_problems_.clear();
  }

  float* sum_of_token(int64_t token) const {
    return sums_ + (token - tokens_.begin) * padded_hidden_size_;
  }

  // Calls body(token, column) for each vector of the sums.
  void for_each_vector(const auto& body) const {
    for_each_head(runtime_, args_.out, tokens_.size(), [&](int64_t token, int64_t) {
      for (int64_t at = 0; at < padded_hidden_size_; at += kLanes) body(tokens_.begin + token, at);
    });
  }

  PitonRuntime& runtime_;
  const PitonMoeExperts& args_;
  const Range tokens_;
  const int64_t padded_hidden_size_;
  std::vector<int32_t> starts_, sorted_tokens_;
  std::vector<float> sorted_weights_;

  float* sums_;
  PitonTensor intermediate_, results_, lora_biases_, lora_inputs_;
  std::vector<GemmProblem> gate_up_problems_, down_problems_;
  int64_t done_ = 0, wave_size_ = 0;
};

}  // namespace

void moe_experts(PitonRuntime& runtime, const PitonMoeExperts& args, int64_t num_tokens) {
  const int64_t parts =
      std::min(num_tokens, ceil_div(num_tokens * args.out.width, kMaxAccumulatedFloats));
  for (int64_t part = 0; part < parts; ++part)
    Experts(runtime, args, {num_tokens, parts, part}).run();
}

}  // namespace piton::PITON_ISA
