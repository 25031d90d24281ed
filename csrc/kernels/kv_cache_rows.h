// Reading and writing a KV cache that keeps each key and value as a row, of floats, int8 or
// FP8 (all layouts but PITON_KV_PANELS).
#pragma once

#include "kernels/quantize.h"

namespace piton::PITON_ISA {

enum KVPart { kKeys, kValues };

// The key and the value of one KV head of one token.
class KVCacheEntry {
 public:
  KVCacheEntry(const PitonKVCache& cache, int64_t block, int64_t head, int64_t offset)
      : cache_(cache), block_(block), head_(head), index_(head * cache.block_size + offset) {}

  int64_t width(KVPart part) const {
    return part == kKeys ? cache_.key_head_size : cache_.value_head_size;
  }

  void* address(KVPart part) const {
    const int64_t stride = part == kKeys ? cache_.key_block_stride : cache_.value_block_stride;
    const int64_t size = cache_.layout == PITON_KV_ROWS ? size_of(cache_.dtype) : 1;
    return static_cast<std::byte*>(part == kKeys ? cache_.keys : cache_.values) +
           (block_ * stride + index_ * padded(width(part))) * size;
  }

  void prefetch() const {
    const int64_t size = cache_.layout == PITON_KV_ROWS ? size_of(cache_.dtype) : 1;
    for (const KVPart part : {kKeys, kValues})
      prefetch_bytes<2>(address(part), 0, width(part) * size);
  }

  // Stores `from`, quantized if the KV cache has 8 bits. The padding gets zeros.
  void write(KVPart part, Row from) const {
    const int64_t padded_size = padded(width(part));
    if (cache_.layout == PITON_KV_ROWS)
      return copy(from, {address(part), cache_.dtype, padded_size});
    int8_t* quantized = static_cast<int8_t*>(address(part));
    if (cache_.layout == PITON_KV_FP8_ROWS) {
      const float scale = token_scale(part) = fp8_scale(from);
      for (int64_t at = 0; at < padded_size; at += kLanes) {
        store(quantized + at, to_fp8(unscaled(from.load(at), scale)));
      }
      return;
    }
    if (cache_.token_scales) {
      const float scale = token_scale(part) = int8_scale(from);
      for (int64_t at = 0; at < padded_size; at += kLanes) {
        store(quantized + at, to_int8(unscaled(from.load(at), scale)));
      }
      return;
    }
    const Row scales = channels(part, 0), offsets = channels(part, 1);
    for (int64_t at = 0; at < padded_size; at += kLanes) {
      store(quantized + at, to_int8(from.load(at) / scales.load(at) + offsets.load(at)));
    }
  }

  // Reads and dequantizes the padded head size into `to`. The padding is zeros.
  template <class T>
  void read(KVPart part, T* to) const {
    const int64_t padded_size = padded(width(part));
    if (cache_.layout == PITON_KV_ROWS) {
      return with_dtype(cache_.dtype, [&]<class Stored>() {
        const Stored* from = static_cast<const Stored*>(address(part));
        if (std::is_same_v<T, Stored>) return void(std::memcpy(to, from, padded_size * sizeof(T)));
        for (int64_t at = 0; at < padded_size; at += kLanes) store(to + at, load(from + at));
      });
    }
    if (cache_.layout == PITON_KV_FP8_ROWS) {
      const auto* codes = static_cast<const uint8_t*>(address(part));
      const float scale = token_scale(part) * 256;
      for (int64_t at = 0; at < padded_size; at += kLanes)
        store(to + at, from_fp8(load_bytes(codes + at) << 8) * scale);
      return;
    }
    const int8_t* quantized = static_cast<const int8_t*>(address(part));
    if (cache_.token_scales) {
      const float scale = token_scale(part);
      for (int64_t at = 0; at < padded_size; at += kLanes)
        store(to + at, load(quantized + at) * scale);
      return;
    }
    const Row scales = channels(part, 0), offsets = channels(part, 1);
    for (int64_t at = 0; at < padded_size; at += kLanes) {
      store(to + at, (load(quantized + at) - offsets.load(at)) * scales.load(at));
    }
  }

  // Returns what read() gives: in place if the KV cache holds T, or else in `spare`.
  template <class T>
  const T* view(KVPart part, T* spare) const {
    if (cache_.layout == PITON_KV_ROWS && cache_.dtype == kDtypeOf<T>) {
      return static_cast<const T*>(address(part));
    }
    read(part, spare);
    return spare;
  }

 private:
  float& token_scale(KVPart part) const {
    return cache_.token_scales[block_ * cache_.scale_block_stride + 2 * index_ + part];
  }

  Row channels(KVPart part, int64_t table) const {
    const int64_t start =
        (table * cache_.num_heads + head_) * (cache_.key_head_size + cache_.value_head_size) +
        (part == kKeys ? 0 : cache_.key_head_size);
    return {const_cast<float*>(cache_.channel_scales) + start, PITON_FLOAT32, width(part)};
  }

  const PitonKVCache& cache_;
  const int64_t block_, head_, index_;
};

struct CacheLocation {
  int32_t block, offset;
};

// Returns where one entry of a token's context is in the KV cache.
inline CacheLocation locate_entry(const PitonKVCache& cache, const PitonTokenContexts& contexts,
                                  int64_t token, int32_t entry) {
  const int32_t* blocks =
      contexts.block_table + contexts.req_indices[token] * contexts.block_table_stride;
  const int32_t size = cache.block_size;
  return {blocks[entry / size], entry % size};
}

}  // namespace piton::PITON_ISA
