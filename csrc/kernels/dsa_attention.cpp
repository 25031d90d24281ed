// Attention to some entries of a latent cache. Each row becomes a request of its own, whose tokens
// are a list of places.
#include <numeric>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/kernels.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kWaveRows = 64;

// Returns how many there are.
int32_t list_places(const PitonSparseAttention& args, int64_t row, Place* places) {
  const int32_t run = args.interleave, round = args.size * run, length = args.entries.lengths[row];
  int32_t count = 0;
  const auto add = [&](int32_t entry) {
    if (args.size > 1) {
      if (entry % round / run != args.rank) return;
      entry = entry / round * run + entry % run;
    }
    places[count++] = place_of(args.cache, args.entries, row, entry);
  };
  if (args.chosen) {
    for (const int32_t entry : std::span(args.chosen + row * args.top_k, args.top_k)) {
      if (0 <= entry && entry < length) add(entry);
    }
    return count;
  }
  const int32_t first = args.window ? std::max<int64_t>(0, length - args.window) : 0;
  for (int32_t entry = first; entry < length; ++entry) add(entry);
  return count;
}

void attend_wave(PitonRuntime& runtime, const PitonSparseAttention& args, int64_t first,
                 int64_t rows) {
  const int32_t* lengths = args.entries.lengths + first;
  const int64_t most = args.chosen   ? args.top_k
                       : args.window ? args.window
                                     : *std::max_element(lengths, lengths + rows);
  std::vector<Place> places(rows * most + 1);
  std::vector<int32_t> starts(rows + 1), counts(rows);
  std::iota(starts.begin(), starts.end(), 0);
  runtime.pool.run(rows, [&](int64_t row, int) {
    counts[row] = list_places(args, first + row, &places[row * most]);
  });

  PitonTensor query = starting_at(args.query, first);
  if (args.rotary_query.data) {
    const int64_t latent = padded(query.width), width = latent + args.rotary_query.width;
    query = rows_at(runtime.staging.take<float>(rows * query.heads * width), query.type,
                    query.heads, width);
    for_each_head(runtime, query, rows, [&](int64_t row, int64_t head) {
      const Row both(query, row, head);
      copy(Row(args.query, first + row, head), both.part(0, latent));
      copy(Row(args.rotary_query, first + row, head), both.part(latent, width - latent));
    });
  }
  attend_to_latents(runtime,
                    {.out = starting_at(args.out, first),
                     .query = query,
                     .log_sum_exp = starting_at(args.log_sum_exp, first),
                     .cache = args.cache,
                     .batch = {starts.data(), counts.data(), nullptr, rows, most, false},
                     .scale = args.scale,
                     .sinks = args.sinks},
                    rows, places.data());
}

}  // namespace

void dsa_attention(PitonRuntime& runtime, const PitonSparseAttention& args, int64_t rows) {
  for (int64_t first = 0; first < rows; first += kWaveRows) {
    attend_wave(runtime, args, first, std::min(kWaveRows, rows - first));
  }
}

}  // namespace piton::PITON_ISA
