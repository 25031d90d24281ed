// Self-drafting: the methods that make a weight's low-bit copy, and the loop of draft passes.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/methods.h"
#include "bindings/weights.h"
#include "weights/blocks.h"

namespace piton {
namespace {

// The buffers that a decode step reads, with an entry or a row for each request.
class DecodeInputs {
 public:
  DecodeInputs(Array token_ids, Array seq_lens, std::vector<Array> positions)
      : size_(token_ids.size()),
        token_ids_(dense<int64_t>(token_ids, "token_ids", {size_})),
        seq_lens_(dense<int32_t>(seq_lens, "seq_lens", {size_})) {
    for (const Array& array : positions)
      positions_.push_back(dense<int64_t>(array, "positions", {size_}));
  }

  void add_group(Array slot_mapping, Array block_table, int64_t block_size) {
    require(block_size > 0, "block_size", "be positive");
    groups_.push_back({dense<int64_t>(slot_mapping, "slot_mapping", {size_}),
                       dense<int32_t>(block_table, "block_table", {size_, kAny}),
                       shape_of(block_table)[1], block_size});
  }

  int64_t size() const { return size_; }

  // Makes `token` the request's next input. Its block must be in the block tables.
  void append(int64_t request, int64_t token) const {
    const int64_t position = seq_lens_[request]++;
    token_ids_[request] = token;
    for (int64_t* positions : positions_) ++positions[request];
    for (const auto& [slots, table, stride, block_size] : groups_) {
      require(0 <= position && position < stride * block_size, "a draft",
              "be within the block table");
      const int64_t block = table[request * stride + position / block_size];
      slots[request] = block * block_size + position % block_size;
    }
  }

 private:
  struct Group {
    int64_t* slot_mapping;
    const int32_t* block_table;
    int64_t stride, block_size;
  };

  int64_t size_;
  int64_t* token_ids_;
  int32_t* seq_lens_;
  std::vector<int64_t*> positions_;
  std::vector<Group> groups_;
};

// For each request, its draft tokens and the index of each one's margin among `margin_bounds`.
using Drafts = std::vector<std::vector<std::pair<int64_t, int64_t>>>;

Drafts draft(const std::vector<Program*>& programs, const DecodeInputs& inputs, Array sampled_array,
             Array margin_array, const std::vector<int64_t>& max_lengths,
             const std::vector<float>& margin_bounds, const std::vector<float>& acceptance,
             float min_chance, float min_total_chance) {
  const int64_t num_reqs = max_lengths.size();
  require(num_reqs <= inputs.size(), "max_lengths", "have no more entries than the inputs");
  require(acceptance.size() == margin_bounds.size() + 1, "acceptance",
          "have a value for each range of margins");
  const int64_t* sampled = dense<int64_t>(sampled_array, "sampled", {num_reqs});
  const float* margins = dense<float>(margin_array, "margins", {num_reqs});
  Drafts drafts(num_reqs);
  // The probability that all of a request's drafts are accepted, or 0 once it has stopped. A
  // request that has stopped computes its last token again.
  std::vector<float> chances(num_reqs, 1);
  float total;
  do {
    for (Program* program : programs) program->run(num_reqs, 0, program->size());
    total = 0;
    for (int64_t request = 0; request < num_reqs; ++request) {
      float& chance = chances[request];
      if (sampled[request] < 0) chance = 0;
      if (chance == 0) continue;
      const int64_t range =
          std::ranges::upper_bound(margin_bounds, margins[request]) - margin_bounds.begin();
      drafts[request].emplace_back(sampled[request], range);
      chance *= acceptance[range];
      if (chance < min_chance || std::ssize(drafts[request]) >= max_lengths[request]) chance = 0;
      if (chance > 0) inputs.append(request, sampled[request]);
      total += chance;
    }
  } while (total > std::max(min_total_chance, 0.f));
  return drafts;
}

PitonWeight describe_float_weight(const PackedWeight& packed, int64_t n, int64_t k) {
  const PitonWeight weight = describe_weight(packed, n, k);
  require(!is_quantized(weight), "weight", "be in float");
  return weight;
}

}  // namespace

void bind_drafting(nanobind::module_& module, LauncherClass& methods) {
  PITON_METHOD(measure_channels, Array sums, PackedWeight weight, int64_t n, int64_t k) {
    float* data = dense<float>(sums, "sums", {kAny, 3, padded(k)});
    launcher.launch(piton_measure_channels, {data, describe_float_weight(weight, n, k)},
                    sums.shape(0));
  };

  PITON_METHOD(requantize, PackedWeight out, PackedWeight weight, int64_t n, int64_t k) {
    const PitonWeight copy = describe_weight(out, n, k);
    const PitonBlocks& blocks = copy.blocks;
    const PitonQuantization& quant = copy.quantization;
    require(copy.format == PITON_WEIGHT_BLOCKS && blocks.factors && !blocks.has_offsets &&
                4 <= blocks.bits && blocks.bits <= 6 && blocks.levels != PITON_LEVELS_IQ4_NL &&
                blocks.block_size >= kPanel && copy.dtype == PITON_FLOAT32 &&
                num_groups_of(copy) == 1 && quant.moments && quant.act_quant == PITON_ACT_HADAMARD,
            "out",
            "be 4- to 6-bit rotated blocks with factors, moments and one float32 scale for each "
            "channel");
    launcher.launch(
        piton_requantize,
        {static_cast<uint8_t*>(const_cast<void*>(copy.panels)), const_cast<int8_t*>(blocks.factors),
         static_cast<float*>(const_cast<void*>(quant.scales)), describe_float_weight(weight, n, k),
         quant.moments, blocks},
        ceil_div(n, kPanel));
  };

  namespace nb = nanobind;
  using namespace nb::literals;
  nb::class_<DecodeInputs>(module, "DecodeInputs",
                           "A decode step's buffers, which the caller keeps alive.")
      .def(nb::init<Array, Array, std::vector<Array>>(), "token_ids"_a, "seq_lens"_a, "positions"_a)
      .def("add_group", &DecodeInputs::add_group, "slot_mapping"_a, "block_table"_a,
           "block_size"_a);
  module.def("draft", draft, "programs"_a, "inputs"_a, "sampled"_a, "margins"_a, "max_lengths"_a,
             "margin_bounds"_a, "acceptance"_a, "min_chance"_a, "min_total_chance"_a,
             "Run the programs again and again, and feed each sampled token back into the inputs.");
}

}  // namespace piton
