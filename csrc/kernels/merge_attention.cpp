// Joins attention over disjoint sets of keys into that over all of them.
#include <cmath>
#include <limits>

#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {

void merge_attention(PitonRuntime& runtime, const PitonMerge& args, int64_t rows) {
  for_each_head(runtime, args.out, rows, [&](int64_t row, int64_t head) {
    const float* sums = args.sums + row * args.parts * args.out.heads + head;
    const auto sum_of_part = [&](int64_t part) { return sums[part * args.out.heads]; };
    // Finite, so that a row that has seen no key gets weights of 0.
    float peak = std::numeric_limits<float>::lowest(), total = 0;
    for (int64_t part = 0; part < args.parts; ++part) peak = std::max(peak, sum_of_part(part));
    for (int64_t part = 0; part < args.parts; ++part) total += std::exp(sum_of_part(part) - peak);

    constexpr int64_t kVectors = 8;
    const Row out(args.out, row, head);
    for (int64_t at = 0; at < out.width; at += kVectors * kLanes) {
      Floats mixed[kVectors] = {};
      for (int64_t part = 0; part < args.parts && total != 0; ++part) {
        const Row own(args.results, row, part * args.out.heads + head);
        const float weight = std::exp(sum_of_part(part) - peak) / total;
        for (int i = 0; i < kVectors; ++i) mixed[i] += own.load(at + i * kLanes) * weight;
      }
      for (int i = 0; i < kVectors; ++i) out.store(at + i * kLanes, mixed[i]);
    }
    if (args.log_sum_exp.data)
      *starting_at(args.log_sum_exp, row, head).data = peak + std::log(total);
  });
}

}  // namespace piton::PITON_ISA
