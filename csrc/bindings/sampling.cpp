// Methods for the sampler: edits of the logits, penalties, and sampling.
#include "bindings/arrays.h"
#include "bindings/methods.h"

namespace piton {
namespace {

PitonTensor describe_logits(const Array& logits) {
  require_dtype(logits, "logits", PITON_FLOAT32);
  return output(logits, "logits", {kAny, kAny});
}

// Describes all of an edit but its table, which has `table_size` rows.
PitonEditLogits describe_edit(const Array& logits, const Array& table_rows, int64_t table_size,
                              const Array& indices, const Array& values) {
  return {.logits = describe_logits(logits),
          .table_rows = dense<int32_t>(table_rows, "table_rows", {shape_of(logits)[0]}),
          .table_size = table_size,
          .indices = dense<int64_t>(indices, "indices", {kAny}),
          .values = dense<float>(values, "values", shape_of(indices)),
          .num_indices = shape_of(indices)[0]};
}

PitonSample describe_sample(const Array& token_ids, const Array& logits, const Array& temperature,
                            const Array& top_k, const Array& top_p, const Array& min_p,
                            const Array& seeds, const Array& positions) {
  const PitonTensor described = describe_logits(logits);
  const Shape shape{shape_of(logits)[0]};
  return {.token_ids = dense<int64_t>(token_ids, "token_ids", shape),
          .logits = described,
          .temperature = dense<float>(temperature, "temperature", shape),
          .top_p = dense<float>(top_p, "top_p", shape),
          .min_p = dense<float>(min_p, "min_p", shape),
          .top_k = dense<int64_t>(top_k, "top_k", shape),
          .seeds = dense<int64_t>(seeds, "seeds", shape),
          .positions = dense<int64_t>(positions, "positions", shape)};
}

}  // namespace

void bind_sampling(LauncherClass& methods) {
  PITON_METHOD(bias_logits, Array logits, Array table_rows, Array biases, Array indices,
               Array values) {
    const float* table = dense<float>(biases, "biases", {kAny, describe_logits(logits).width});
    PitonEditLogits edit = describe_edit(logits, table_rows, shape_of(biases)[0], indices, values);
    edit.biases = table, edit.adds = true;
    launcher.launch(piton_edit_logits, edit, shape_of(logits)[0]);
  };

  PITON_METHOD(restrict_logits, Array logits, Array table_rows, Array bitmasks, Array indices,
               Array values) {
    const int64_t num_words = (describe_logits(logits).width + 31) / 32;
    const int32_t* table = dense<int32_t>(bitmasks, "bitmasks", {kAny, num_words});
    PitonEditLogits edit =
        describe_edit(logits, table_rows, shape_of(bitmasks)[0], indices, values);
    edit.bitmasks = table;
    launcher.launch(piton_edit_logits, edit, shape_of(logits)[0]);
  };

  PITON_METHOD(penalize, Array logits, Array token_ids, Array history_offsets, Array penalties) {
    const PitonTensor described = describe_logits(logits);
    const Shape shape{shape_of(logits)[0], 3};
    launcher.launch(
        piton_penalize,
        {described, dense<int32_t>(token_ids, "token_ids", {kAny}), shape_of(token_ids)[0],
         reinterpret_cast<int32_t (*)[3]>(
             dense<int32_t>(history_offsets, "history_offsets", shape)),
         reinterpret_cast<float (*)[3]>(dense<float>(penalties, "penalties", shape))},
        shape[0]);
  };

  PITON_METHOD(sample, Array token_ids, Array logits, Array temperature, Array top_k, Array top_p,
               Array min_p, Array seeds, Array positions) {
    const PitonSample args =
        describe_sample(token_ids, logits, temperature, top_k, top_p, min_p, seeds, positions);
    launcher.launch(piton_sample, args, logits.shape(0));
  };

  PITON_METHOD(sample_with_margins, Array token_ids, Array margins, Array logits, Array temperature,
               Array top_k, Array top_p, Array min_p, Array seeds, Array positions) {
    PitonSample args =
        describe_sample(token_ids, logits, temperature, top_k, top_p, min_p, seeds, positions);
    args.margins = dense<float>(margins, "margins", shape_of(token_ids));
    launcher.launch(piton_sample, args, logits.shape(0));
  };
}

}  // namespace piton
