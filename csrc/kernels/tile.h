// The GEMM microkernel, which linear layers and attention share: a tile [M <= kTileRows, 32] of
// float32 accumulators, held in registers, gets x [M, K] times one weight panel [K, 32].
//
// The tile's rows of x are packed in chunks of 32 k, as [K / 32][M][32]. Each accumulator is one
// chain of additions along its stretch of K, whatever the M of its tile. That makes the GEMM batch
// invariant.
#pragma once

#include "kernels/row.h"

namespace piton::PITON_ISA {

constexpr int kVectors = kPanel / kLanes;

// Tuned to each register file: 32 vectors on AVX-512 and Arm, and 16 on AVX2. kMaxAccumulators is
// the most that still leave registers for a whole step of the panel.
#if defined(__AVX512F__)
constexpr int kTileRows = 12, kMaxAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kTileRows = 6, kMaxAccumulators = 8;
#elif defined(__aarch64__)
constexpr int kTileRows = 4, kMaxAccumulators = 24;
#else
constexpr int kTileRows = 3, kMaxAccumulators = 8;
#endif

// The rows of a tile that scales its sums after every short stretch of K. With fewer sums, the CPU
// scales them while it multiplies the next stretch. On Zen 5, six rows are a fifth faster than
// twelve for a stretch of 64 k.
constexpr int kScalingTileRows = std::min(kTileRows, 6);

// A tile with too many accumulators makes two passes along K, each over every other vector of
// columns.
constexpr int passes_for(int64_t rows) { return rows * kVectors > kMaxAccumulators ? 2 : 1; }

template <int kRowCount, int kIndex>
struct Pass {
  static constexpr int kRows = kRowCount, kFirst = kIndex, kStride = passes_for(kRows);
  static constexpr bool kIsLast = kIndex + 1 == kStride;

  template <class Body>
  PITON_INLINE static void each_vector(const Body& body) {
    PITON_UNROLL for (int v = kIndex; v < kVectors; v += kStride) body(v);
  }
  template <class Body>
  PITON_INLINE static void each(const Body& body) {
    PITON_UNROLL for (int row = 0; row < kRows; ++row) {
      PITON_UNROLL for (int v = kIndex; v < kVectors; v += kStride) body(row, v);
    }
  }
};

// Calls body.template operator()<Pass>() for each pass of a tile.
template <int kMaxRows = kTileRows, int kRows = 1, class Body>
PITON_INLINE void for_each_pass(int64_t rows, const Body& body) {
  if constexpr (kRows < kMaxRows) {
    if (rows > kRows) return for_each_pass<kMaxRows, kRows + 1>(rows, body);
  }
  body.template operator()<Pass<kRows, 0>>();
  if constexpr (passes_for(kRows) == 2) body.template operator()<Pass<kRows, 1>>();
}

// The element type in which x is packed for a panel of T.
#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
template <class T>
using Operand = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16, float>;
#else
template <class T>
using Operand = float;
#endif

// The offset of element `at` of a row, in chunks [rows][32]. Each row is so at a fixed offset.
constexpr int64_t chunk_index(int64_t rows, int64_t row, int64_t at) {
  return at / kPanel * rows * kPanel + row * kPanel + at % kPanel;
}

// Copies `count` elements of a row, from `start` on, into one row of a tile's packed x.
template <class X>
void gather_row(Row source, int64_t start, int64_t count, X* tile, int64_t rows, int64_t row) {
  with_dtype(source.dtype, [=]<class T>() {
    const Row from = source.of<T>();
    X* to = tile + row * kPanel;
    for (int64_t at = start; at < start + count; at += kPanel, to += rows * kPanel) {
      if (std::is_same_v<T, X> && at + kPanel <= from.width) {
        std::memcpy(to, from.address(at), kPanel * sizeof(T));
        continue;
      }
      PITON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        store(to + lane, from.load(at + lane));
      }
    }
  });
}

// One step of a panel: floats, or pairs of bfloat16.
using Step = Words[kVectors];

// Reads the steps of a plain panel.
template <class T>
struct PanelReader {
  static constexpr int64_t kStepBytes = kPanel * kStepK<T> * sizeof(T);

  PanelReader() = default;
  explicit PanelReader(const T* at) : at(at) {}
  PanelReader(const PitonWeight& weight, int64_t panel, int64_t k = 0)
      : at(static_cast<const T*>(weight.panels) + (panel * padded(weight.k) + k) * kPanel) {}

  PITON_INLINE void next(Step& step) {
    PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
      if constexpr (kStepK<T> == 2) {
        step[v] = read<Words>(at + 2 * v * kLanes);
      } else {
        step[v] = Words(load(at + v * kLanes));
      }
    }
    at += kPanel * kStepK<T>;
  }

  const T* at;
};

// Prefetches `pace` more bytes at each step, so that memory works while the tile computes. The
// passes share at most two cache lines a step. The address may lie outside any allocation.
struct Prefetcher {
  Prefetcher(const void* from, int64_t pace) : at(reinterpret_cast<uintptr_t>(from)), pace(pace) {}

  template <class Pass>
  PITON_INLINE void next() {
    PITON_UNROLL for (int line = Pass::kFirst; line < 2; line += Pass::kStride) {
      __builtin_prefetch(reinterpret_cast<const void*>(at + 64 * line));
    }
    at += pace;
    // Or the compiler keeps an address for each step of a chunk, on the stack.
    asm("" : "+r"(at));
  }

  // Does the same for many steps at once.
  PITON_INLINE void skip(int64_t steps) {
    const uintptr_t end = at + steps * pace;
    for (; at < end; at += 64) __builtin_prefetch(reinterpret_cast<const void*>(at));
    at = end;
  }

  uintptr_t at;
  int64_t pace;
};

template <class T, class Pass>
struct Tile {
  static constexpr int kRows = Pass::kRows;

  PITON_INLINE void clear() {
    Pass::each([&](int row, int v) { sums[row][v] = Floats{}; });
  }
  PITON_INLINE void store_to(float* chunk) const {
    Pass::each([&](int row, int v) { store(chunk + row * kPanel + v * kLanes, sums[row][v]); });
  }

  // Accumulates the product of `chunks` chunks of x with the panel's next steps.
  template <class X, class Reader>
  PITON_INLINE void multiply(const X* x, int64_t chunks, Reader& panel, Prefetcher& prefetcher) {
    // A tall tile is one of many, so its x is no longer in the L1 cache.
    uintptr_t later_rows = reinterpret_cast<uintptr_t>(x) + 4096;
    for (; chunks > 0; --chunks, x += (kRows - 1) * kPanel) {
      _Pragma("GCC unroll 1") for (const auto* end = x + kPanel; x != end;) {
        PITON_UNROLL for (int repeat = 0; repeat < kUnrolled; ++repeat, x += kStepK<T>) {
          Step step;
          panel.next(step);
          prefetcher.next<Pass>();
          if constexpr (kRows > 8) {
            __builtin_prefetch(reinterpret_cast<const void*>(later_rows));
            later_rows += kRows * kStepK<T> * sizeof *x;
          }
          add(x, step);
        }
      }
    }
  }

  Floats sums[kRows][kVectors];

  // Accumulates the product of one step with the k at `x`.
  PITON_INLINE void add(const float* x, const Step& step) {
    PITON_UNROLL for (int k = 0; k < kStepK<T>; ++k) {
      Pass::each([&](int row, int v) {
        Words weights = step[v];
        if (kStepK<T> == 2) weights = k == 0 ? weights << 16 : weights & 0xffff0000;
        sums[row][v] = accumulated(sums[row][v], splat(x[row * kPanel + k]), Floats(weights));
      });
    }
  }

#if defined(__AVX512BF16__)
  PITON_INLINE void add(const BFloat16* x, const Step& step) {
    Pass::each([&](int row, int v) {
      const Words pair = read<uint32_t>(x + row * kPanel) + Words{};
      sums[row][v] = _mm512_dpbf16_ps(sums[row][v], __m512bh(step[v]), __m512bh(pair));
    });
  }
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  // Not BFDOT, which rounds each sum to odd: these two round as a float multiply does.
  PITON_INLINE void add(const BFloat16* x, const Step& step) {
    Pass::each([&](int row, int v) {
      const bfloat16x8_t pair =
          vreinterpretq_bf16_u32(vdupq_n_u32(read<uint32_t>(x + row * kPanel)));
      const bfloat16x8_t weights = vreinterpretq_bf16_u32(step[v]);
      sums[row][v] = vbfmlaltq_f32(vbfmlalbq_f32(sums[row][v], weights, pair), weights, pair);
    });
  }
#endif

 private:
  // Half a step is so little work that the loop's own instructions count.
  static constexpr int kUnrolled = Pass::kStride == 1 ? 1 : 4 / kStepK<T>;
};

}  // namespace piton::PITON_ISA
