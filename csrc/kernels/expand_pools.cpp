// Expands an indexer's top-k pools [num_tokens, num_pools] to the entries that attention reads.
#include <algorithm>
#include <numeric>

#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

// A token is some thousand stores, so a small decode step is not worth more than one task.
constexpr int64_t kTaskTokens = 16;

void expand(const PitonExpandPools& args, int64_t token) {
  const int64_t size = args.pool_size, width = (args.num_pools + 1) * size - 1;
  const int64_t length = std::max(args.context_lens[token], 0), num_complete = length / size;
  const int32_t* pools = args.pool_indices + token * args.num_pools;
  int32_t *out = args.topk_indices + token * width, *const end = out + width;
  const auto append = [&](int64_t first, int64_t count) {
    std::iota(out, out + count, first);
    out += count;
  };
  for (int64_t nth = 0; nth < std::min(num_complete, args.num_pools); ++nth) {
    append(pools[nth] * size, size);
  }
  append(num_complete * size, length % size);
  std::fill(out, end, -1);
}

}  // namespace

void expand_pools(PitonRuntime& runtime, const PitonExpandPools& args, int64_t num_tokens) {
  runtime.pool.run(ceil_div(num_tokens, kTaskTokens), [&](int64_t task, int) {
    const int64_t end = std::min(num_tokens, (task + 1) * kTaskTokens);
    for (int64_t token = task * kTaskTokens; token < end; ++token) expand(args, token);
  });
}

}  // namespace piton::PITON_ISA
