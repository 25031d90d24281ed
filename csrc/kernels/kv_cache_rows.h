// A cache that keeps each token's key and value as a row, of floats or of int8.
#pragma once

#include "kernels/rounding.h"

namespace piton::PITON_ISA {

enum CachePart { kKeys, kValues };

// One head of one token.
class CachedToken {
 public:
  CachedToken(const PitonCache& cache, int64_t block, int64_t head, int64_t offset)
      : cache_(cache), block_(block), head_(head), index_(head * cache.block_size + offset) {}

  int64_t width(CachePart part) const {
    return part == kKeys ? cache_.key_width : cache_.value_width;
  }

  void* address(CachePart part) const {
    const int64_t stride = part == kKeys ? cache_.key_block_stride : cache_.value_block_stride;
    const int64_t size = cache_.layout == PITON_INT8_ROWS ? 1 : size_of(cache_.type);
    return static_cast<std::byte*>(part == kKeys ? cache_.keys : cache_.values) +
           (block_ * stride + index_ * padded(width(part))) * size;
  }

  void prefetch() const {
    const int64_t size = cache_.layout == PITON_INT8_ROWS ? 1 : size_of(cache_.type);
    for (const CachePart part : {kKeys, kValues}) {
      const auto* start = static_cast<const std::byte*>(address(part));
      for (int64_t at = 0; at < width(part) * size; at += 64) __builtin_prefetch(start + at, 0, 2);
    }
  }

  // The padding gets zeros.
  void write(CachePart part, Row from) const {
    const int64_t depth = padded(width(part));
    if (cache_.layout == PITON_ROWS) return copy(from, {address(part), cache_.type, depth});
    int8_t* codes = static_cast<int8_t*>(address(part));
    if (cache_.token_scales) {
      const float scale = token_scale(part) = int8_scale(from);
      for (int64_t at = 0; at < depth; at += kLanes) {
        store(codes + at, to_int8(unscaled(from.load(at), scale)));
      }
      return;
    }
    const Row scales = channels(part, 0), offsets = channels(part, 1);
    for (int64_t at = 0; at < depth; at += kLanes) {
      store(codes + at, to_int8(from.load(at) / scales.load(at) + offsets.load(at)));
    }
  }

  // Fills the padded width, with zeros past the part's own.
  template <class T>
  void read(CachePart part, T* to) const {
    const int64_t depth = padded(width(part));
    if (cache_.layout == PITON_ROWS) {
      return with_type(cache_.type, [&]<class Stored>() {
        const Stored* from = static_cast<const Stored*>(address(part));
        if (std::is_same_v<T, Stored>) return void(std::memcpy(to, from, depth * sizeof(T)));
        for (int64_t at = 0; at < depth; at += kLanes) store(to + at, load(from + at));
      });
    }
    const int8_t* codes = static_cast<const int8_t*>(address(part));
    if (cache_.token_scales) {
      const float scale = token_scale(part);
      for (int64_t at = 0; at < depth; at += kLanes) store(to + at, load(codes + at) * scale);
      return;
    }
    const Row scales = channels(part, 0), offsets = channels(part, 1);
    for (int64_t at = 0; at < depth; at += kLanes) {
      store(to + at, (load(codes + at) - offsets.load(at)) * scales.load(at));
    }
  }

  // What read() gives, but in the cache itself if that holds Ts. Otherwise it is in `spare`.
  template <class T>
  const T* view(CachePart part, T* spare) const {
    if (cache_.layout == PITON_ROWS && cache_.type == kTypeOf<T>) {
      return static_cast<const T*>(address(part));
    }
    read(part, spare);
    return spare;
  }

 private:
  float& token_scale(CachePart part) const {
    return cache_.token_scales[block_ * cache_.scale_block_stride + 2 * index_ + part];
  }

  Row channels(CachePart part, int64_t table) const {
    const int64_t start = (table * cache_.heads + head_) * (cache_.key_width + cache_.value_width) +
                          (part == kKeys ? 0 : cache_.key_width);
    return {const_cast<float*>(cache_.channel_scales) + start, PITON_FLOAT32, width(part)};
  }

  const PitonCache& cache_;
  const int64_t block_, head_, index_;
};

struct Place {
  int32_t block, offset;
};

inline Place place_of(const PitonCache& cache, const PitonEntries& entries, int64_t row,
                      int32_t entry) {
  const int32_t* blocks = entries.block_table + entries.owners[row] * entries.table_width;
  const int32_t size = cache.block_size;
  return {blocks[entry / size], entry % size};
}

}  // namespace piton::PITON_ISA
