// Writes keys and values [num_tokens, num_kv_heads, head_size] into the KV cache by the slot
// mapping, optionally with RoPE on the keys. It writes no byte that belongs to another slot.
#include "kernels/kernels.h"
#include "kernels/kv_cache.h"
#include "kernels/kv_cache_rows.h"
#include "kernels/rope.h"

namespace piton::PITON_ISA {
namespace {

template <class T>
void write_head(const PitonWriteKVCache& args, int64_t token, int64_t head, T* key) {
  const PitonKVCache& cache = args.cache;
  const int64_t block = args.slot_mapping[token] / cache.block_size;
  const int64_t offset = args.slot_mapping[token] % cache.block_size,
                token_in_panel = offset % kPanel;
  const KVCachePanels<T> panels{cache};

  const Row source(args.key, token, head);
  if (args.rope.positions) {
    apply_rope<T>(args.rope, token, source, Row(key, cache.dtype, source.width));
  } else {
    std::memcpy(key, source.data, source.width * sizeof(T));
  }
  if (cache.layout != PITON_KV_PANELS) {
    const KVCacheEntry cached(cache, block, head, offset);
    cached.write(kKeys, Row(key, kDtypeOf<T>, source.width));
    cached.write(kValues, Row(args.value, token, head));
    return;
  }
  // The padding is multiplied too, so it must not keep what the block held before.
  const int64_t padded_size = padded(source.width);
  std::fill(key + source.width, key + padded_size, T{});
  T* keys = panels.keys(block, head, offset) + panel_index<T>(token_in_panel, 0);
  for (int64_t at = 0; at < padded_size; at += kStepK<T>) {
    std::memcpy(keys + at * kPanel, key + at, kStepK<T> * sizeof(T));
  }

  const T* value = static_cast<const T*>(Row(args.value, token, head).data);
  for (int64_t start = 0; start < cache.value_head_size; start += kPanel) {
    T* values = panels.values(block, head, offset) + panels.value_index(token_in_panel, start);
    const int64_t count = std::min(kPanel, cache.value_head_size - start);
    for (int64_t at = 0; at < count; ++at) values[at * kStepK<T>] = value[start + at];
  }
}

}  // namespace

void write_kv_cache(PitonRuntime& runtime, const PitonWriteKVCache& args, int64_t num_tokens) {
  with_dtype(args.cache.dtype, [&]<class T>() {
    // Neighboring tokens share CPU cache lines, so a task takes a run of tokens of one head.
    constexpr int64_t kRunTokens = 16;
    const int64_t runs = ceil_div(num_tokens, kRunTokens),
                  padded_size = padded(args.cache.key_head_size);
    T* keys = runtime.scratch.take<T>(runtime.pool.threads() * padded_size);
    // Each few elements go to another line, which one token alone seldom finds in the CPU cache.
    const int64_t elements = (8 * ceil_div(num_tokens, runs) + 32) * padded_size;
    for_each_index(runtime, args.cache.num_heads * runs, elements, [&](int64_t task, int thread) {
      const int64_t first = task % runs * kRunTokens;
      for (int64_t token = first; token < std::min(first + kRunTokens, num_tokens); ++token) {
        if (args.slot_mapping[token] >= 0)
          write_head(args, token, task / runs, keys + thread * padded_size);
      }
    });
  });
}

}  // namespace piton::PITON_ISA
