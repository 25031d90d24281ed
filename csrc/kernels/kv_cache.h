// Addressing in a KV cache with the layout PITON_KV_PANELS.
#pragma once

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

  const PitonKVCache& cache;
};

}  // namespace piton::PITON_ISA
