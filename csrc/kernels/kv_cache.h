// Addressing in a KV cache with the layout PITON_KV_PANELS.
#pragma once

#include <algorithm>
#include <ranges>
#include <span>

#include "kernels/simd.h"

namespace piton::PITON_ISA {

// Finds the panels of one KV head that hold the token at `offset` in a block.
template <class T>
struct KVCachePanels {
  T* keys(int64_t block, int64_t head, int64_t offset) const {
    return static_cast<T*>(cache.keys) + block * cache.key_block_stride +
           first_token(head, offset) * padded(cache.key_head_size);
  }
  T* values(int64_t block, int64_t head, int64_t offset) const {
    return static_cast<T*>(cache.values) + block * cache.value_block_stride +
           first_token(head, offset) * padded(cache.value_head_size);
  }
  static constexpr int64_t value_index(int64_t token, int64_t at) {
    return at / kPanel * kPanel * kPanel + panel_index<T>(at % kPanel, token);
  }
  int64_t first_token(int64_t head, int64_t offset) const {
    return head * cache.block_size + offset / kPanel * kPanel;
  }
  struct Place {
    T *keys, *values;
    int64_t column;
  };
  // Returns the two panels that hold one KV head of a slot, and the slot's index within them.
  Place place_of(int64_t slot, int64_t head) const {
    const int64_t block = slot / cache.block_size, offset = slot % cache.block_size;
    return {keys(block, head, offset), values(block, head, offset), offset % kPanel};
  }
  // Covers the tokens [first, stop) with calls of on_tile(token), and else of on_token(token).
  template <class OnTile, class OnToken>
  void for_each_tile(const int64_t* slot_mapping, int64_t first, int64_t stop,
                     const OnTile& on_tile, const OnToken& on_token) const {
    for (int64_t token = first; token < stop;) {
      if (token + kLanes <= stop && is_tile(slot_mapping + token)) {
        on_tile(token);
        token += kLanes;
      } else {
        on_token(token++);
      }
    }
  }
  // Returns whether kLanes slots form a *tile*: neighbors in one panel, with no padding, whose keys
  // and values can be copied a whole vector at a time.
  bool is_tile(const int64_t* slots) const {
    return sizeof(T) * kStepK<T> == sizeof(uint32_t) && cache.layout == PITON_KV_PANELS &&
           cache.key_head_size % kPanel == 0 && cache.value_head_size % kPanel == 0 &&
           slots[0] % kLanes == 0 &&
           std::ranges::equal(std::span(slots, kLanes),
                              std::views::iota(slots[0], slots[0] + kLanes));
  }

  const PitonKVCache& cache;
};

}  // namespace piton::PITON_ISA
