// Turns 32 tokens of a cache of rows into the panels that attention multiplies.
#pragma once

#include "kernels/kv_cache_rows.h"
#include "kernels/tile.h"

namespace piton::PITON_ISA {

// The narrowest type that holds a T exactly, and whose steps are whole words.
template <class T>
using Staged = std::conditional_t<std::is_same_v<T, Float16>, float, T>;

// A latent key is both parts of its token, and its value is the first part again.
template <class T>
struct Staging {
  int64_t row_width() const { return padded(cache.key_width) + padded(cache.value_width); }
  int64_t key_depth() const { return latent ? row_width() : padded(cache.key_width); }
  int64_t value_width() const { return latent ? cache.key_width : cache.value_width; }

  // Takes token_at(i) for each i below `tokens`, and zeros for the rest. `rows` has room for kLanes
  // rows. Null `values` are not wanted.
  template <class TokenAt>
  void stage(const TokenAt& token_at, int64_t tokens, T* keys, T* values, T* rows) const {
    const int64_t width = row_width(), second = padded(cache.key_width);
    for (int64_t first = 0; first < kPanel; first += kLanes) {
      Rows own_keys, own_values;
      for (int nth = 0; nth < kLanes; ++nth) {
        T* row = rows + nth * width;
        if (first + nth >= tokens) {
          std::fill_n(row, width, T{});
          own_keys[nth] = own_values[nth] = row;
          continue;
        }
        const CachedToken cached = token_at(first + nth);
        own_keys[nth] = cached.view(kKeys, row);
        own_values[nth] = cached.view(kValues, row + second);
      }
      to_keys(own_keys, second, keys + panel_index<T>(first, 0));
      if (latent) to_keys(own_values, width - second, keys + panel_index<T>(first, second));
      if (values) to_values(latent ? own_keys : own_values, values + panel_index<T>(0, first));
    }
  }

  const PitonCache& cache;
  const bool latent;

 private:
  static constexpr int kPerWord = kStepDepth<T>;
  static_assert(kPerWord * sizeof(T) == 4);

  using Rows = const T* [kLanes];

  static void to_keys(const Rows& rows, int64_t depth, T* keys) {
    for (int64_t at = 0; at < depth; at += kLanes * kPerWord) {
      Words words[kLanes];
      PITON_UNROLL for (int i = 0; i < kLanes; ++i) words[i] = read<Words>(rows[i] + at);
      transpose(words);
      PITON_UNROLL for (int i = 0; i < kLanes; ++i) {
        write(keys + (at + i * kPerWord) * kPanel, words[i]);
      }
    }
  }

  void to_values(const Rows& rows, T* values) const {
    const int64_t depth = padded(value_width());
    for (int64_t start = 0; start < depth; start += kPanel, values += kPanel * kPanel) {
      for (int token = 0; token < kLanes; token += kPerWord) {
        const T *own = rows[token] + start, *next = rows[token + kPerWord - 1] + start;
        PITON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
          const Words words = kPerWord == 1 ? read<Words>(own + lane)
                                            : widen(read<Halves>(own + lane)) |
                                                  widen(read<Halves>(next + lane)) << 16;
          write(values + token * kPanel + lane * kPerWord, words);
        }
      }
    }
  }
};

}  // namespace piton::PITON_ISA
