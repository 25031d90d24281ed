// Copies keys and values [num_tokens, num_kv_heads, head_size] out of a KV cache of panels by the
// slot mapping, for KV connectors. It undoes write_kv_cache.
#include "kernels/kernels.h"
#include "kernels/kv_cache.h"
#include "kernels/row.h"

namespace piton::PITON_ISA {
namespace {

template <class T>
void read_head(const PitonReadKVCache& args, int64_t token, int64_t head) {
  const PitonKVCache& cache = args.cache;
  const KVCachePanels<T> panels{cache};
  const auto [keys, values, column] = panels.place_of(args.slot_mapping[token], head);

  T* key = static_cast<T*>(Row(args.key, token, head).data);
  const int64_t whole = cache.key_head_size / kStepK<T> * kStepK<T>;
  for (int64_t at = 0; at < whole; at += kStepK<T>) {
    std::memcpy(key + at, keys + column * kStepK<T> + at * kPanel, kStepK<T> * sizeof(T));
  }
  if (whole < cache.key_head_size) key[whole] = keys[panel_index<T>(column, whole)];

  T* value = static_cast<T*>(Row(args.value, token, head).data);
  for (int64_t start = 0; start < cache.value_head_size; start += kPanel) {
    const T* from = values + panels.value_index(column, start);
    const int64_t count = std::min(kPanel, cache.value_head_size - start);
    for (int64_t at = 0; at < count; ++at) value[start + at] = from[at * kStepK<T>];
  }
}

template <class T>
void read_tile(const PitonReadKVCache& args, int64_t first, int64_t head) {
  const PitonKVCache& cache = args.cache;
  const KVCachePanels<T> panels{cache};
  const auto [keys, values, column] = panels.place_of(args.slot_mapping[first], head);

  T* key = static_cast<T*>(Row(args.key, first, head).data);
  for (int64_t at = 0; at < cache.key_head_size; at += kLanes * kStepK<T>) {
    Words words[kLanes];
    PITON_UNROLL for (int i = 0; i < kLanes; ++i) {
      words[i] = read<Words>(keys + panel_index<T>(column, at + i * kStepK<T>));
    }
    transpose(words);
    PITON_UNROLL for (int i = 0; i < kLanes; ++i)
        write(key + i * args.key.row_stride + at, words[i]);
  }

  for (int token = 0; token < kLanes; token += kStepK<T>) {
    T* value = static_cast<T*>(Row(args.value, first + token, head).data);
    for (int64_t at = 0; at < cache.value_head_size; at += kLanes) {
      const T* from = values + panels.value_index(column + token, at);
      if constexpr (kStepK<T> == 2) {
        const Words pairs = read<Words>(from);
        write(value + at, __builtin_convertvector(pairs, Halves));
        write(value + args.value.row_stride + at, __builtin_convertvector(pairs >> 16, Halves));
      } else {
        std::memcpy(value + at, from, kLanes * sizeof(T));
      }
    }
  }
}

}  // namespace

void read_kv_cache(PitonRuntime& runtime, const PitonReadKVCache& args, int64_t num_tokens) {
  with_dtype(args.cache.dtype, [&]<class T>() {
    // Neighboring tokens share CPU cache lines, so a task takes a panel's worth of one head.
    const int64_t num_heads = args.cache.num_heads;
    const int64_t elements = kPanel * (args.cache.key_head_size + args.cache.value_head_size);
    const auto read_run = [&](int64_t task, int) {
      const int64_t first = task / num_heads * kPanel, head = task % num_heads;
      KVCachePanels<T>{args.cache}.for_each_tile(
          args.slot_mapping, first, std::min(first + kPanel, num_tokens),
          [&](int64_t token) { read_tile<T>(args, token, head); },
          [&](int64_t token) { read_head<T>(args, token, head); });
    };
    for_each_index(runtime, ceil_div(num_tokens, kPanel) * num_heads, elements, read_run);
  });
}

}  // namespace piton::PITON_ISA
