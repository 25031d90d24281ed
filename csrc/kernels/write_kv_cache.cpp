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

// Writes one head of a tile of tokens. `rotated` has room for their keys.
template <class T>
void write_tile(const PitonWriteKVCache& args, int64_t first, int64_t head, T* rotated) {
  const PitonKVCache& cache = args.cache;
  const KVCachePanels<T> panels{cache};
  const auto [keys, values, column] = panels.place_of(args.slot_mapping[first], head);

  const T* sources[kLanes];
  for (int token = 0; token < kLanes; ++token) {
    Row key(args.key, first + token, head);
    if (args.rope.positions) {
      const Row to(rotated + token * key.width, cache.dtype, key.width);
      apply_rope<T>(args.rope, first + token, std::exchange(key, to), to);
    }
    sources[token] = static_cast<const T*>(key.data);
  }
  for (int64_t at = 0; at < cache.key_head_size; at += kLanes * kStepK<T>) {
    Words words[kLanes];
    PITON_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = read<Words>(sources[i] + at);
    transpose(words);
    PITON_UNROLL for (int i = 0; i < kLanes; ++i) {
      write(keys + panel_index<T>(column, at + i * kStepK<T>), words[i]);
    }
  }

  for (int token = 0; token < kLanes; token += kStepK<T>) {
    const T* value = static_cast<const T*>(Row(args.value, first + token, head).data);
    for (int64_t at = 0; at < cache.value_head_size; at += kLanes) {
      T* to = values + panels.value_index(column + token, at);
      if constexpr (kStepK<T> == 2) {
        const T* next = value + args.value.row_stride;
        write(to, widen(read<Halves>(value + at)) | widen(read<Halves>(next + at)) << 16);
      } else {
        std::memcpy(to, value + at, kLanes * sizeof(T));
      }
    }
  }
}

}  // namespace

void write_kv_cache(PitonRuntime& runtime, const PitonWriteKVCache& args, int64_t num_tokens) {
  with_dtype(args.cache.dtype, [&]<class T>() {
    // Neighboring tokens share CPU cache lines, so a task takes a run of tokens of one head.
    constexpr int64_t kRunTokens = 16;
    const int64_t runs = ceil_div(num_tokens, kRunTokens),
                  padded_size = padded(args.cache.key_head_size);
    T* keys = runtime.scratch.take<T>(runtime.pool.threads() * kLanes * padded_size);
    // Each few elements go to another line, which one token alone seldom finds in the CPU cache.
    const int64_t elements = (8 * ceil_div(num_tokens, runs) + 32) * padded_size;
    for_each_index(runtime, args.cache.num_heads * runs, elements, [&](int64_t task, int thread) {
      const int64_t first = task / args.cache.num_heads * kRunTokens,
                    head = task % args.cache.num_heads;
      T* scratch = keys + thread * kLanes * padded_size;
      KVCachePanels<T>{args.cache}.for_each_tile(
          args.slot_mapping, first, std::min(first + kRunTokens, num_tokens),
          [&](int64_t token) { write_tile(args, token, head, scratch); },
          [&](int64_t token) {
            if (args.slot_mapping[token] >= 0) write_head(args, token, head, scratch);
          });
    });
  });
}

}  // namespace piton::PITON_ISA
