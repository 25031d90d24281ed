// The `Format` concept, which is what the GEMM asks of a weight format's kernel, and the parts that
// the formats share. PITON_WEIGHT_FORMATS in piton.h lists the formats.
#pragma once

#include <concepts>

#include "kernels/tile.h"
#include "weights/quantized.h"

namespace piton::PITON_ISA {

// Whether a tile is the only, the first or a later one to read this slice of a panel.
enum class Visit { kOnly, kFirst, kLater };

// One tile's rows of x over one slice of K, and the accumulators that they go to.
template <class Element>
struct TileSlice {
  Element* x;         // [chunk][row][32]
  float* act_scales;  // What a format keeps about each row's quantization.
  int64_t rows;       // Rows of x, not counting planes.
  Range chunks;
  float* sums;  // [row][32]: added to, unless `chunks` starts at k = 0.
  Visit visit;
  void* saved;  // Room for this slice of the panel in bfloat16.
};

// A GEMM kernel for one weight format. It is constructed from the weight and the dtype of x.
template <class F>
concept Format =
    std::constructible_from<F, const PitonWeight&, PitonDtype> &&
    // `Element` is the type in which x is packed. A `Cursor` is a position in a panel.
    requires(const F format, const TileSlice<typename F::Element>& slice, typename F::Cursor cursor,
             Row x, int64_t matrix, int64_t panel, int64_t row, float* buffer, Prefetcher& ahead) {
      // The bytes of 32 k of a panel, and of each step in which they are read.
      { F::kChunkBytes } -> std::convertible_to<int64_t>;
      { F::kStepBytes } -> std::convertible_to<int64_t>;
      // How many rows of a tile stand for one row of x.
      { format.planes } -> std::convertible_to<int64_t>;
      // How many chunks a slice of K must keep together.
      { format.subgroup_chunks } -> std::convertible_to<int64_t>;
      // The floats of `act_scales` that each row of a tile needs.
      { format.act_scale_floats } -> std::convertible_to<int64_t>;
      // Returns the start of a panel.
      { format.open(panel) } -> std::same_as<typename F::Cursor>;
      // Packs x: `prepare` once for each row, then `gather` for each slice of that row.
      format.gather(format.prepare(x, matrix, buffer), slice, row);
      // Adds the product of the slice with the panel to `slice.sums`.
      format.multiply(slice, cursor, ahead);
    };

// A cursor over one panel's group scales and zeros, along K.
class Scales {
 public:
  Scales() = default;
  Scales(const PitonWeight& weight, int64_t panel)
      : scales_(weight.quantization.scales),
        zeros_(weight.quantization.zeros),
        dtype_(weight.dtype),
        group_chunks_(weight.quantization.group_size / kPanel),
        index_(panel * num_groups_of(weight) * kPanel),
        chunks_left_(group_chunks_) {}

  // Returns the cursor at this chunk. This cursor must be at the panel's start.
  PITON_INLINE Scales from(int64_t chunk) const {
    Scales later = *this;
    later.index_ += chunk / group_chunks_ * kPanel;
    later.chunks_left_ -= chunk % group_chunks_;
    return later;
  }

  // Advances by `chunks`, which must not pass the end of the quantization group.
  PITON_INLINE void skip(int64_t chunks) {
    if ((chunks_left_ -= chunks) > 0) return;
    chunks_left_ = group_chunks_;
    index_ += kPanel;
  }

  PITON_INLINE bool has_zeros() const { return zeros_; }
  PITON_INLINE void read_scales(Floats (&to)[kVectors]) const { read(scales_, to); }
  PITON_INLINE void read_zeros(Floats (&to)[kVectors]) const { read(zeros_, to); }

 private:
  PITON_INLINE void read(const void* table, Floats (&to)[kVectors]) const {
    with_dtype(dtype_, [&]<class T>() {
      const T* from = static_cast<const T*>(table) + index_;
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + 1024));
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) to[v] = load(from + v * kLanes);
    });
  }

  const void *scales_, *zeros_;
  PitonDtype dtype_;
  int64_t group_chunks_, index_, chunks_left_;
};

}  // namespace piton::PITON_ISA
