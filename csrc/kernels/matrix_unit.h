// The GEMM microkernel on matrix instructions: Intel's AMX tiles, or Arm's smmla and bfmmla.
//
// multiply_matrices<kFlipsSign>(x, rows, chunks, steps_of, on_chunk, sums) writes sums [rows][32],
// the product of x [chunks][rows][32] with as many chunks of a plain panel.
//   x is bfloat16, and the sums are floats. Or x is int8, the weights are unsigned bytes, and the
//   sums are exact. kFlipsSign is that of the `IntegerDot`.
//   steps_of(chunk) returns the first step of a chunk of the panel.
//   on_chunk(chunk) is called once for each chunk, and is for prefetching.
//
// A row's sums do not depend on the other rows. In bfloat16 they round differently from the vector
// tile's, so a kernel must use this for every M or for none.
#pragma once

#include "kernels/tile.h"

namespace piton::PITON_ISA {

// kMatrixRows is the most rows of a call. Sums over less of K than kMinMatrixDepth are not worth
// fetching from the unit.
#if defined(__AMX_TILE__)
constexpr bool kHasMatrixUnit = true;
constexpr int64_t kMatrixRows = 32, kMinMatrixDepth = 64;
#elif defined(__ARM_FEATURE_MATMUL_INT8)
constexpr bool kHasMatrixUnit = true;
constexpr int64_t kMatrixRows = 16, kMinMatrixDepth = 32;
#else
constexpr bool kHasMatrixUnit = false;
constexpr int64_t kMatrixRows = kTileRows, kMinMatrixDepth = 0;
#endif

template <class T>
constexpr bool kOnMatrixUnit = kHasMatrixUnit && std::is_same_v<T, BFloat16>;

// Of a step of a plain panel, or of a row of the sums.
constexpr int64_t kWordRowBytes = 4 * kPanel;

template <bool kFlipsSign = false, class Element, class StepsOf, class OnChunk>
void multiply_matrices(const Element* x, int64_t rows, int64_t chunks, const StepsOf& steps_of,
                       const OnChunk& on_chunk, void* sums);

// The same, for chunks that follow each other. Each takes `prefetch_steps` steps of `ahead`.
template <bool kFlipsSign = false, class Element>
void multiply_matrices(const Element* x, int64_t rows, int64_t chunks, const void* steps,
                       Prefetcher& ahead, int64_t prefetch_steps, void* sums) {
  const auto steps_of = [=](int64_t chunk) {
    return static_cast<const Element*>(steps) + chunk * kPanel * kPanel;
  };
  const auto prefetch = [&](int64_t) { ahead.skip(prefetch_steps); };
  multiply_matrices<kFlipsSign>(x, rows, chunks, steps_of, prefetch, sums);
}

}  // namespace piton::PITON_ISA

#if defined(__AMX_TILE__)
#include "kernels/matrix_unit_amx.h"
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include "kernels/matrix_unit_arm.h"
#endif
