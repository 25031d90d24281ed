// Repetition, frequency and presence penalties, in time that follows the history's length.
#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

void penalize(PitonRuntime& runtime, const PitonPenalize& args, int64_t rows) {
  constexpr int32_t kDone = -1;
  const int64_t vocabulary = args.logits.width;
  int32_t* scratch = runtime.scratch.take<int32_t>(runtime.pool.threads() * vocabulary);
  runtime.pool.run(rows, [&](int64_t row, int thread) {
    const auto [start, generated, end] = args.spans[row];
    const auto [repetition, frequency, presence] = args.penalties[row];
    float* logits = static_cast<float*>(Row(args.logits, row).data);
    int32_t* counts = scratch + thread * vocabulary;

    for (int32_t at = start; at < end; ++at) counts[args.tokens[at]] = 0;
    for (int32_t at = generated; at < end; ++at) ++counts[args.tokens[at]];
    for (int32_t at = start; at < end; ++at) {
      const int32_t count = std::exchange(counts[args.tokens[at]], kDone);
      if (count == kDone) continue;
      float& logit = logits[args.tokens[at]];
      logit = logit > 0 ? logit / repetition : logit * repetition;
      if (count > 0) logit -= frequency * count + presence;
    }
  });
}

}  // namespace piton::PITON_ISA
