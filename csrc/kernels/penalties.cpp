// Repetition, frequency and presence penalties on logits [num_logits, vocab_size]. The time depends
// on the length of a request's history, not on the vocabulary.
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

void penalize(PitonRuntime& runtime, const PitonPenalize& args, int64_t num_logits) {
  constexpr int32_t kDone = -1;
  const int64_t vocab_size = args.logits.width;
  int32_t* scratch = runtime.scratch.take<int32_t>(runtime.pool.threads() * vocab_size);
  runtime.pool.run(num_logits, [&](int64_t row, int thread) {
    const auto [start, generated, end] = args.history_offsets[row];
    const auto [repetition, frequency, presence] = args.penalties[row];
    float* logits = static_cast<float*>(Row(args.logits, row).data);
    int32_t* counts = scratch + thread * vocab_size;

    for (int32_t at = start; at < end; ++at) counts[args.token_ids[at]] = 0;
    for (int32_t at = generated; at < end; ++at) ++counts[args.token_ids[at]];
    for (int32_t at = start; at < end; ++at) {
      const int32_t count = std::exchange(counts[args.token_ids[at]], kDone);
      if (count == kDone) continue;
      float& logit = logits[args.token_ids[at]];
      logit = logit > 0 ? logit / repetition : logit * repetition;
      if (count > 0) logit -= frequency * count + presence;
    }
  });
}

}  // namespace piton::PITON_ISA
