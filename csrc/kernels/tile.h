// The product of a few rows with one panel, in registers: the core of linear layers and attention.
//
// Each sum is one chain down the depth, whatever the number of rows in its tile. That is what makes
// a row's result independent of its batch.
#pragma once

#include "kernels/row.h"

namespace piton::PITON_ISA {

constexpr int kVectors = kPanel / kLanes;

// As many rows as leave registers for one step of the panel.
#if defined(__AVX512F__)
constexpr int kTileRows = 12;
#elif defined(__AVX2__) || defined(__aarch64__)
constexpr int kTileRows = 3;
#else
constexpr int kTileRows = 1;
#endif

// The type in which rows meet a panel of T.
#if defined(__AVX512BF16__)
template <class T>
using Operand = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16, float>;
#else
template <class T>
using Operand = float;
#endif

// A tile's rows and sums are stored in chunks [rows][32], so that each is at a fixed offset.
constexpr int64_t chunk_index(int64_t rows, int64_t row, int64_t at) {
  return at / kPanel * rows * kPanel + row * kPanel + at % kPanel;
}

// Copies `depth` elements of a row of T, beginning at `start`, into one row of a tile.
template <class T>
PITON_INLINE void gather_row(Row from, int64_t start, int64_t depth, Operand<T>* tile, int64_t rows,
                             int64_t row) {
  from = from.of<T>();
  for (int64_t at = 0; at < depth; at += kPanel, tile += rows * kPanel) {
    if (std::is_same_v<T, Operand<T>> && start + at + kPanel <= from.width) {
      std::memcpy(tile + row * kPanel, from.address(start + at), kPanel * sizeof(T));
      continue;
    }
    PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(tile + row * kPanel + v * kLanes, from.load(start + at + v * kLanes));
    }
  }
}

// One step of a panel: floats, or pairs of bfloat16.
using Step = Words[kVectors];

template <class T>
struct PanelReader {
  static constexpr int64_t kStepBytes = kPanel * kStepDepth<T> * sizeof(T);

  PITON_INLINE void next(Step& step) {
    PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
      if constexpr (kStepDepth<T> == 2) {
        step[v] = read<Words>(at + 2 * v * kLanes);
      } else {
        step[v] = Words(load(at + v * kLanes));
      }
    }
    at += kPanel * kStepDepth<T>;
  }

  const T* at;
};

// Asks for `pace` more bytes at each step, at most two cache lines, so that the memory works while
// the tile computes. The address may lie outside any allocation.
struct Prefetcher {
  Prefetcher(const void* from, int64_t pace) : at(reinterpret_cast<uintptr_t>(from)), pace(pace) {}

  PITON_INLINE void next() {
    __builtin_prefetch(reinterpret_cast<const void*>(at));
    __builtin_prefetch(reinterpret_cast<const void*>(at + 64));
    at += pace;
  }

  uintptr_t at;
  int64_t pace;
};

template <class T, int kRows>
struct Tile {
  PITON_INLINE void clear() {
    each([&](int row, int v) { sums[row][v] = Floats{}; });
  }
  PITON_INLINE void load_from(const float* chunk) {
    each([&](int row, int v) { sums[row][v] = load(chunk + row * kPanel + v * kLanes); });
  }
  PITON_INLINE void store_to(float* chunk) const {
    each([&](int row, int v) { store(chunk + row * kPanel + v * kLanes, sums[row][v]); });
  }

  // Adds the product of `chunks` chunks of the rows with as much of the panel.
  template <class Reader>
  PITON_INLINE void multiply(const Operand<T>* x, int64_t chunks, Reader& panel,
                             Prefetcher& prefetcher) {
    // A tall tile is one of many, whose rows come from a further cache.
    uintptr_t later_rows = reinterpret_cast<uintptr_t>(x) + 4096;
    for (; chunks > 0; --chunks, x += (kRows - 1) * kPanel) {
      for (const auto* end = x + kPanel; x != end; x += kStepDepth<T>) {
        Step step;
        panel.next(step);
        prefetcher.next();
        if constexpr (kRows > 8) {
          __builtin_prefetch(reinterpret_cast<const void*>(later_rows));
          later_rows += kRows * kStepDepth<T> * sizeof *x;
        }
        add(x, step);
      }
    }
  }

  Floats sums[kRows][kVectors];

 private:
  template <class Body>
  PITON_INLINE static void each(const Body& body) {
    PITON_UNROLL for (int row = 0; row < kRows; ++row) {
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) body(row, v);
    }
  }

  PITON_INLINE void add(const float* x, const Step& step) {
    PITON_UNROLL for (int depth = 0; depth < kStepDepth<T>; ++depth) {
      each([&](int row, int v) {
        Words weights = step[v];
        if (kStepDepth<T> == 2) weights = depth == 0 ? weights << 16 : weights & 0xffff0000;
        sums[row][v] = fma(splat(x[row * kPanel + depth]), Floats(weights), sums[row][v]);
      });
    }
  }

#if defined(__AVX512BF16__)
  PITON_INLINE void add(const BFloat16* x, const Step& step) {
    each([&](int row, int v) {
      const Words pair = read<uint32_t>(x + row * kPanel) + Words{};
      sums[row][v] = _mm512_dpbf16_ps(sums[row][v], __m512bh(step[v]), __m512bh(pair));
    });
  }
#endif
};

// Calls body.template operator()<rows>().
template <int kRows = 1, class Body>
PITON_INLINE void with_rows(int64_t rows, const Body& body) {
  if constexpr (kRows < kTileRows) {
    if (rows > kRows) return with_rows<kRows + 1>(rows, body);
  }
  body.template operator()<kRows>();
}

}  // namespace piton::PITON_ISA
