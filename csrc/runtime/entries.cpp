// The entry points of piton.h. Each checks the indices in its arguments, then runs the kernel of
// the runtime's instruction set.
#include <algorithm>
#include <new>

#include "piton.h"
#include "runtime/link.h"
#include "runtime/runtime.h"
#include "runtime/trace.h"

namespace {

constexpr const char* kBlockOutside = "a block is outside the KV cache";
constexpr const char* kSlotOutside = "a slot is outside the KV cache";
constexpr const char* kRequestOutside = "a request is outside the block table";
constexpr const char* kSequenceTooLong = "a sequence is longer than its block table";

template <class Index>
bool all_within(const Index* indices, int64_t count, int64_t low, int64_t high) {
  return std::all_of(indices, indices + count, [=](Index i) { return low <= i && i < high; });
}

// Each overload returns null, or what is wrong. This one is for kernels that read no indices.
template <class Args>
const char* check(const Args&, int64_t) {
  return nullptr;
}

const char* check(const PitonEmbedding& args, int64_t num_tokens) {
  return args.is_shard || all_within(args.ids, num_tokens, 0, args.vocab_size)
             ? nullptr
             : "an id is outside the table";
}

const char* check(const PitonMapExperts& args, int64_t num_tokens) {
  for (int64_t token = 0; token < num_tokens; ++token) {
    if (!all_within(args.topk_ids + token * args.ids_stride, args.top_k, -1, args.num_experts)) {
      return "an expert is outside the table";
    }
  }
  return nullptr;
}

const char* check(const PitonRope& rope, int64_t num_tokens) {
  return !rope.positions || all_within(rope.positions, num_tokens, 0, rope.max_positions)
             ? nullptr
             : "a position is outside the RoPE table";
}

const char* check(const PitonRotary& args, int64_t num_tokens) {
  return check(args.rope, num_tokens);
}

const char* check(const PitonWriteKVCache& args, int64_t num_tokens) {
  const int64_t num_slots = args.cache.num_blocks * args.cache.block_size;
  if (!all_within(args.slot_mapping, num_tokens, -1, num_slots)) return kSlotOutside;
  return check(args.rope, num_tokens);
}

const char* check(const PitonReadKVCache& args, int64_t num_tokens) {
  const int64_t num_slots = args.cache.num_blocks * args.cache.block_size;
  return all_within(args.slot_mapping, num_tokens, 0, num_slots) ? nullptr : kSlotOutside;
}

const char* check(const PitonBatch& batch, int64_t num_tokens) {
  const int32_t* starts = batch.query_start_loc;
  if (starts[0] != 0) return "query_start_loc must begin at 0";
  for (int64_t request = 0; starts[request] < num_tokens; ++request) {
    if (request == batch.num_reqs) return "query_start_loc must end at num_tokens";
    const int64_t start = starts[request], end = starts[request + 1];
    if (end < start || end > num_tokens) return "query_start_loc must rise to num_tokens";
  }
  return nullptr;
}

const char* check(const PitonBatch& batch, const PitonKVCache& cache, int64_t num_tokens) {
  if (const char* error = check(batch, num_tokens)) return error;
  for (int64_t request = 0; batch.query_start_loc[request] < num_tokens; ++request) {
    const int64_t query_len = batch.query_start_loc[request + 1] - batch.query_start_loc[request];
    const int64_t seq_len = batch.seq_lens[request];
    if (seq_len == 0) continue;
    if (seq_len < (batch.causal ? query_len : 1)) return "a sequence is shorter than its queries";
    const int64_t num_blocks = (seq_len + cache.block_size - 1) / cache.block_size;
    if (num_blocks > batch.block_table_stride) return kSequenceTooLong;
    const int32_t* blocks = batch.block_table + request * batch.block_table_stride;
    if (!all_within(blocks, num_blocks, 0, cache.num_blocks)) return kBlockOutside;
  }
  return nullptr;
}

const char* check(const PitonAttention& args, int64_t num_tokens) {
  return check(args.batch, args.cache, num_tokens);
}

const char* check(const PitonMlaAttention& args, int64_t num_tokens) {
  return check(args.batch, args.cache, num_tokens);
}

const char* check(const PitonDenseAttention& args, int64_t num_tokens) {
  return check(args.batch, num_tokens);
}

// A token reads its last `window` entries, or all if that is 0. The KV cache holds one in `cp_size`
// of them.
const char* check(const PitonTokenContexts& contexts, const PitonKVCache& cache, int64_t num_tokens,
                  int64_t window = 0, int64_t cp_size = 1) {
  if (!all_within(contexts.req_indices, num_tokens, 0, contexts.num_reqs)) return kRequestOutside;
  const int64_t size = cache.block_size * cp_size, stride = contexts.block_table_stride;
  if (!all_within(contexts.context_lens, num_tokens, 0, stride * size + 1)) return kSequenceTooLong;
  for (int64_t token = 0; token < num_tokens; ++token) {
    const int64_t length = contexts.context_lens[token];
    const int64_t first = window ? std::max<int64_t>(0, length - window) / size : 0;
    const int32_t* blocks = contexts.block_table + contexts.req_indices[token] * stride;
    if (!all_within(blocks + first, (length + size - 1) / size - first, 0, cache.num_blocks)) {
      return kBlockOutside;
    }
  }
  return nullptr;
}

const char* check(const PitonIndexerTopk& args, int64_t num_tokens) {
  return check(args.contexts, args.cache, num_tokens);
}

const char* check(const PitonDsaAttention& args, int64_t num_tokens) {
  const int64_t window = args.topk_indices ? 0 : args.window;
  return check(args.contexts, args.cache, num_tokens, window, args.cp_size);
}

const char* check(const PitonCompressKV& args, int64_t num_tokens) {
  return check(args.contexts, args.cache, num_tokens, 2 * args.ratio);
}

const char* check(const PitonBlockTopk& args, int64_t num_tokens) {
  return check(args.contexts, args.cache, num_tokens);
}

const char* check(const PitonBlockSparseAttention& args, int64_t num_tokens) {
  if (!all_within(args.req_indices, num_tokens, 0, args.num_reqs)) return kRequestOutside;
  if (!all_within(args.num_keys, num_tokens, 1, args.top_k * args.block_size + 1)) {
    return "a token has no keys, or more than its selected blocks hold";
  }
  const int64_t size = args.cache.block_size, per_block = args.block_size / size;
  for (int64_t row = 0; row < num_tokens * args.cache.num_heads; ++row) {
    const int64_t token = row / args.cache.num_heads;
    const int32_t* blocks = args.block_table + args.req_indices[token] * args.block_table_stride;
    const int32_t* selected = args.topk_blocks + row * args.top_k;
    for (int64_t left = (args.num_keys[token] + size - 1) / size; left > 0; left -= per_block) {
      const int64_t first = *selected++ * per_block, count = std::min(left, per_block);
      if (first < 0 || first + count > args.block_table_stride) {
        return "a selected block is outside the block table";
      }
      if (!all_within(blocks + first, count, 0, args.cache.num_blocks)) return kBlockOutside;
    }
  }
  return nullptr;
}

const char* check(const PitonStateCache& cache, int64_t num_tokens) {
  return all_within(cache.src_blocks, num_tokens, -1, cache.num_blocks) &&
                 all_within(cache.dst_blocks, num_tokens, -1, cache.num_blocks)
             ? nullptr
             : "a block is outside the SSM state cache";
}

const char* check(const PitonCausalConv1d& args, int64_t num_tokens) {
  return check(args.state_cache, num_tokens);
}

const char* check(const PitonSsmScan& args, int64_t num_tokens) {
  const char* error = check(args.batch, num_tokens);
  return error ? error : check(args.state_cache, num_tokens);
}

const char* check(const PitonLora& args, int64_t num_tokens) {
  if (!all_within(args.lora_indices, num_tokens, -1, args.num_adapters)) {
    return "a LoRA adapter is outside the stack";
  }
  if (!all_within(args.lora_ranks, args.num_adapters, 0, args.lora_b.num_heads + 1)) {
    return "a LoRA rank is above the maximum";
  }
  const int32_t *bounds = args.slice_bounds, *end = bounds + args.num_slices;
  return *bounds == 0 && *end == args.out.width && std::is_sorted(bounds, end + 1)
             ? nullptr
             : "slice_bounds must rise from 0 to the output size";
}

const char* check(const PitonMoeRoute& args, int64_t num_tokens) {
  return !args.fixed_ids ||
                 all_within(args.fixed_ids, num_tokens * args.top_k, 0, args.logits.width)
             ? nullptr
             : "an expert is outside the logits";
}

const char* check(const PitonMoeExperts& args, int64_t num_tokens) {
  if (const PitonExpertLora& lora = args.lora; lora.lora_indices) {
    if (!all_within(lora.lora_indices, num_tokens, -1, lora.num_adapters)) {
      return "a LoRA adapter is outside the stack";
    }
    const int64_t count = lora.num_adapters * args.down.num_matrices;
    if (!all_within(lora.lora_ranks, count, 0, lora.down_b.num_heads + 1)) {
      return "a LoRA rank is above the maximum";
    }
  }
  return all_within(args.topk_ids, num_tokens * args.top_k, -1, args.down.num_matrices)
             ? nullptr
             : "an expert is outside the stack";
}

const char* check(const PitonEditLogits& args, int64_t num_logits) {
  if (!all_within(args.table_rows, num_logits, -1, args.table_size)) {
    return "a row is outside the table";
  }
  return all_within(args.indices, args.num_indices, 0, num_logits * args.logits.width)
             ? nullptr
             : "an index is outside the logits";
}

const char* check(const PitonPenalize& args, int64_t num_logits) {
  for (int64_t row = 0; row < num_logits; ++row) {
    const auto [start, generated, end] = args.history_offsets[row];
    if (start < 0 || generated < start || end < generated || end > args.num_token_ids) {
      return "a history is outside token_ids";
    }
  }
  return all_within(args.token_ids, args.num_token_ids, 0, args.logits.width)
             ? nullptr
             : "a token is outside the vocabulary";
}

template <class Args, class Kernel>
const char* check_and_run(Kernel kernel, PitonRuntime& runtime, const Args& args,
                          int64_t num_tokens) {
  if (num_tokens == 0) return nullptr;
  if (const char* error = check(args, num_tokens)) return error;
  runtime.pool.set_num_tokens(num_tokens);
  try {
    kernel(runtime, args, num_tokens);
  } catch (const std::bad_alloc&) {
    return "out of memory for scratch space";
  } catch (const piton::PeerLost&) {
    return "another rank of the group has ended";
  }
  return nullptr;
}

// What tells a kernel's calls apart in a trace.
template <class Args>
std::string sizes_of(const Args&) {
  return "";
}

std::string sizes_of(const PitonLinear& args) {
  return " " + std::to_string(args.weight.n) + "x" + std::to_string(args.weight.k);
}

template <class Args, class Kernel>
const char* enter(const char* name, Kernel kernel, PitonRuntime& runtime, const Args& args,
                  int64_t num_tokens) {
  piton::Trace* const trace = runtime.pool.trace();
  if (trace) trace->begin_call([&] { return name + sizes_of(args); });
  const char* error = check_and_run(kernel, runtime, args, num_tokens);
  if (trace) trace->end_call();
  return error;
}

}  // namespace

#define PITON_DEFINE(name, Args)                                                          \
  const char* piton_##name(PitonRuntime* runtime, const Args* args, int64_t num_tokens) { \
    return enter(#name, runtime->kernels.name, *runtime, *args, num_tokens);              \
  }
PITON_KERNELS(PITON_DEFINE)
