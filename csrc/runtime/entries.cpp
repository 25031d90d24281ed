// The C entries: each checks the indices in its arguments, then runs the chosen kernel.
#include <algorithm>
#include <new>

#include "piton.h"
#include "runtime/link.h"
#include "runtime/runtime.h"

namespace {

template <class Index>
bool all_within(const Index* indices, int64_t count, int64_t low, int64_t high) {
  return std::all_of(indices, indices + count, [=](Index i) { return low <= i && i < high; });
}

template <class Args>
const char* check(const Args&, int64_t) {
  return nullptr;
}

const char* check(const PitonEmbedding& args, int64_t rows) {
  return args.is_part || all_within(args.ids, rows, 0, args.vocabulary)
             ? nullptr
             : "an id is outside the table";
}

const char* check(const PitonAssign& args, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    if (!all_within(args.chosen + row * args.chosen_stride, args.top_k, -1, args.experts)) {
      return "an expert is outside the table";
    }
  }
  return nullptr;
}

const char* check(const PitonRotation& rotation, int64_t rows) {
  return !rotation.positions || all_within(rotation.positions, rows, 0, rotation.max_positions)
             ? nullptr
             : "a position is outside the rotary table";
}

const char* check(const PitonRotary& args, int64_t rows) { return check(args.rotation, rows); }

const char* check(const PitonWriteCache& args, int64_t rows) {
  const int64_t slots = args.cache.blocks * args.cache.block_size;
  if (!all_within(args.slots, rows, -1, slots)) return "a slot is outside the cache";
  return check(args.rotation, rows);
}

const char* check(const PitonBatch& batch, int64_t rows) {
  if (batch.query_starts[0] != 0) return "query_starts must begin at 0";
  for (int64_t request = 0; batch.query_starts[request] < rows; ++request) {
    if (request == batch.requests) return "query_starts must end at the row count";
    const int64_t start = batch.query_starts[request], end = batch.query_starts[request + 1];
    if (end < start || end > rows) return "query_starts must rise to the row count";
  }
  return nullptr;
}

const char* check(const PitonBatch& batch, const PitonCache& cache, bool may_be_empty,
                  int64_t rows) {
  if (const char* fault = check(batch, rows)) return fault;
  for (int64_t request = 0; batch.query_starts[request] < rows; ++request) {
    const int64_t start = batch.query_starts[request], end = batch.query_starts[request + 1];
    const int64_t length = batch.seq_lens[request];
    if (length == 0 && may_be_empty) continue;
    if (length < (batch.causal ? end - start : 1)) return "a sequence is shorter than its queries";
    const int64_t blocks = (length + cache.block_size - 1) / cache.block_size;
    if (blocks > batch.table_width) return "a sequence is longer than its block table";
    if (!all_within(batch.block_table + request * batch.table_width, blocks, 0, cache.blocks)) {
      return "a block is outside the cache";
    }
  }
  return nullptr;
}

const char* check(const PitonAttention& args, int64_t rows) {
  return check(args.batch, args.cache, args.log_sum_exp.data, rows);
}

const char* check(const PitonLatentAttention& args, int64_t rows) {
  return check(args.batch, args.cache, args.log_sum_exp.data, rows);
}

const char* check(const PitonDenseAttention& args, int64_t rows) { return check(args.batch, rows); }

// A row reads its last `reach` entries, or all if that is 0. The cache has one in `ranks` of them.
const char* check(const PitonEntries& entries, const PitonCache& cache, int64_t rows,
                  int64_t reach = 0, int64_t ranks = 1) {
  if (!all_within(entries.owners, rows, 0, entries.requests))
    return "an owner is outside the table";
  const int64_t size = cache.block_size * ranks;
  if (!all_within(entries.lengths, rows, 0, entries.table_width * size + 1)) {
    return "a sequence is longer than its block table";
  }
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t length = entries.lengths[row];
    const int64_t first = reach ? std::max<int64_t>(0, length - reach) / size : 0;
    const int32_t* blocks = entries.block_table + entries.owners[row] * entries.table_width;
    if (!all_within(blocks + first, (length + size - 1) / size - first, 0, cache.blocks)) {
      return "a block is outside the cache";
    }
  }
  return nullptr;
}

const char* check(const PitonChooseKeys& args, int64_t rows) {
  return check(args.entries, args.cache, rows);
}

const char* check(const PitonSparseAttention& args, int64_t rows) {
  return check(args.entries, args.cache, rows, args.chosen ? 0 : args.window, args.size);
}

const char* check(const PitonCompress& args, int64_t rows) {
  return check(args.entries, args.cache, rows, 2 * args.ratio);
}

const char* check(const PitonStates& states, int64_t rows) {
  return all_within(states.sources, rows, -1, states.count) &&
                 all_within(states.targets, rows, -1, states.count)
             ? nullptr
             : "a state is outside the cache";
}

const char* check(const PitonConvolve& args, int64_t rows) { return check(args.states, rows); }

const char* check(const PitonRecur& args, int64_t rows) {
  const char* fault = check(args.batch, rows);
  return fault ? fault : check(args.states, rows);
}

const char* check(const PitonLowRank& args, int64_t rows) {
  if (!all_within(args.adapters, rows, -1, args.count)) return "an adapter is outside the stack";
  if (!all_within(args.ranks, args.count, 0, args.up.heads + 1)) return "a rank is beyond the most";
  const int32_t *bounds = args.bounds, *end = bounds + args.parts;
  return *bounds == 0 && *end == args.out.width && std::is_sorted(bounds, end + 1)
             ? nullptr
             : "bounds must rise from 0 to the width";
}

const char* check(const PitonRoute& args, int64_t rows) {
  return !args.given || all_within(args.given, rows * args.top_k, 0, args.logits.width)
             ? nullptr
             : "an expert is outside the logits";
}

const char* check(const PitonExperts& args, int64_t rows) {
  return all_within(args.experts, rows * args.top_k, -1, args.down.matrices)
             ? nullptr
             : "an expert is outside the stack";
}

const char* check(const PitonPenalize& args, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    const auto [start, generated, end] = args.spans[row];
    if (start < 0 || generated < start || end < generated || end > args.token_count) {
      return "a span is outside the tokens";
    }
  }
  return all_within(args.tokens, args.token_count, 0, args.logits.width)
             ? nullptr
             : "a token is outside the vocabulary";
}

template <class Args, class Kernel>
const char* enter(Kernel kernel, PitonRuntime& runtime, const Args& args, int64_t rows) {
  if (rows == 0) return nullptr;
  if (const char* fault = check(args, rows)) return fault;
  try {
    kernel(runtime, args, rows);
  } catch (const std::bad_alloc&) {
    return "out of memory for scratch space";
  } catch (const piton::PeerLost&) {
    return "another rank of the group has ended";
  }
  return nullptr;
}

}  // namespace

#define PITON_DEFINE(name, Args)                                                    \
  const char* piton_##name(PitonRuntime* runtime, const Args* args, int64_t rows) { \
    return enter(runtime->kernels.name, *runtime, *args, rows);                     \
  }
PITON_KERNELS(PITON_DEFINE)
