// Transposes 32 tokens of a KV cache of rows (MLA, DSA or int8) into the key and value panels that
// attention's GEMMs read. piton.h describes the panels, as PITON_KV_PANELS.
#pragma once

#include "kernels/kv_cache_rows.h"
#include "kernels/tile.h"

namespace piton::PITON_ISA {

// The narrowest type that holds a T exactly, and whose steps are whole words.
template <class T>
using Staged = std::conditional_t<std::is_same_v<T, Float16>, float, T>;

// For MLA, a key is the latent and then the RoPE part, and a value is the latent again.
template <class T>
struct Staging {
  int64_t row_width() const { return padded(cache.key_head_size) + padded(cache.value_head_size); }
  int64_t padded_key_size() const { return is_mla ? row_width() : padded(cache.key_head_size); }
  int64_t value_head_size() const { return is_mla ? cache.key_head_size : cache.value_head_size; }

  // Stages token_at(i) for each i below `tokens`, and zeros for the rest. `rows` is scratch for
  // kLanes rows. Values are skipped if `values` is null.
  template <class TokenAt>
  void stage(const TokenAt& token_at, int64_t tokens, T* keys, T* values, T* rows) const {
    const int64_t width = row_width(), value_offset = padded(cache.key_head_size);
    for (int64_t first = 0; first < kPanel; first += kLanes) {
      Rows key_rows, value_rows;
      for (int nth = 0; nth < kLanes; ++nth) {
        T* row = rows + nth * width;
        if (first + nth >= tokens) {
          std::fill_n(row, width, T{});
          key_rows[nth] = value_rows[nth] = row;
          continue;
        }
        const KVCacheEntry cached = token_at(first + nth);
        key_rows[nth] = cached.view(kKeys, row);
        value_rows[nth] = cached.view(kValues, row + value_offset);
      }
      to_keys(key_rows, value_offset, keys + panel_index<T>(first, 0));
      if (is_mla)
        to_keys(value_rows, width - value_offset, keys + panel_index<T>(first, value_offset));
      if (values) to_values(is_mla ? key_rows : value_rows, values + panel_index<T>(0, first));
    }
  }

  const PitonKVCache& cache;
  const bool is_mla;

 private:
  static constexpr int kPerWord = kStepK<T>;
  static_assert(kPerWord * sizeof(T) == 4);

  using Rows = const T* [kLanes];

  static void to_keys(const Rows& rows, int64_t padded_size, T* keys) {
    for (int64_t at = 0; at < padded_size; at += kLanes * kPerWord) {
      Words words[kLanes];
      PITON_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = read<Words>(rows[i] + at);
      transpose(words);
      PITON_UNROLL for (int i = 0; i < kLanes; ++i) {
        write(keys + (at + i * kPerWord) * kPanel, words[i]);
      }
    }
  }

  void to_values(const Rows& rows, T* values) const {
    const int64_t padded_size = padded(value_head_size());
    for (int64_t start = 0; start < padded_size; start += kPanel, values += kPanel * kPanel) {
      for (int token = 0; token < kLanes; token += kPerWord) {
        const T *current = rows[token] + start, *next = rows[token + kPerWord - 1] + start;
        PITON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
          const Words words = kPerWord == 1 ? read<Words>(current + lane)
                                            : widen(read<Halves>(current + lane)) |
                                                  widen(read<Halves>(next + lane)) << 16;
          write(values + token * kPanel + lane * kPerWord, words);
        }
      }
    }
  }
};

}  // namespace piton::PITON_ISA
