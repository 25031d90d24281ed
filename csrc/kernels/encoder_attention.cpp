// Attention among each request's own rows. Their keys go into a cache that lasts for the call, a
// few requests at a time, so that it stays near.
#include <numeric>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kWaveRows = 512;

void attend_wave(PitonRuntime& runtime, const PitonDenseAttention& args, const int32_t* given,
                 int64_t requests) {
  const int64_t first_row = given[0], rows = given[requests] - first_row;
  std::vector<int32_t> starts{0}, lengths;
  for (int64_t request = 0; request < requests; ++request) {
    starts.push_back(given[request + 1] - first_row);
    lengths.push_back(given[request + 1] - given[request]);
  }

  const int64_t width = ceil_div(std::ranges::max(lengths), kPanel);
  std::vector<int32_t> table(requests * width);
  std::vector<int64_t> slots(rows);
  int64_t blocks = 0;
  for (int64_t request = 0; request < requests; ++request) {
    std::iota(&table[request * width], &table[request * width] + width, blocks);
    std::iota(slots.begin() + starts[request], slots.begin() + starts[request + 1],
              blocks * kPanel);
    blocks += ceil_div(lengths[request], kPanel);
  }

  const int64_t tokens = args.key.heads * kPanel, size = size_of(args.key.type);
  const int64_t keys = tokens * padded(args.key.width), values = tokens * padded(args.value.width);
  std::byte* memory = runtime.staging.take<std::byte>(blocks * (keys + values) * size);
  const PitonCache cache{.keys = memory,
                         .values = memory + keys * size,
                         .type = args.key.type,
                         .blocks = blocks,
                         .block_size = kPanel,
                         .heads = args.key.heads,
                         .key_width = args.key.width,
                         .value_width = args.value.width,
                         .key_block_stride = keys + values,
                         .value_block_stride = keys + values};
  write_kv_cache(runtime,
                 {.cache = cache,
                  .key = starting_at(args.key, first_row),
                  .value = starting_at(args.value, first_row),
                  .slots = slots.data()},
                 rows);
  attention(runtime,
            {.out = starting_at(args.out, first_row),
             .query = starting_at(args.query, first_row),
             .cache = cache,
             .batch = {starts.data(), lengths.data(), table.data(), requests, width, false},
             .scale = args.scale,
             .window = args.window,
             .two_sided = args.window > 0},
            rows);
}

}  // namespace

void dense_attention(PitonRuntime& runtime, const PitonDenseAttention& args, int64_t rows) {
  for (const int32_t *first = args.batch.query_starts, *end; *first < rows; first = end) {
    for (end = first + 1; *end < rows && *end - *first < kWaveRows;) ++end;
    attend_wave(runtime, args, first, end - first);
  }
}

}  // namespace piton::PITON_ISA
