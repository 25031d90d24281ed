// The `Format` concept, which is what the GEMM asks of a weight format's kernel, and the parts that
// the formats share. PITON_WEIGHT_FORMATS in piton.h lists the formats.
#pragma once

#include <concepts>

#include "kernels/matrix_unit.h"
#include "weights/quantized.h"

namespace piton::PITON_ISA {

// Whether a tile is the only, the first or a later one to read this slice of a panel.
enum class Visit { kOnly, kFirst, kLater };

// What a format may keep of a panel for the later tiles, for each k of a slice of int8 activations.
constexpr int64_t kSavedBytesPerK = 48;

// One tile's rows of x over one slice of K, and the accumulators that they go to.
template <class Element>
struct TileSlice {
  Element* x;         // [chunk][row][32]
  float* act_scales;  // What a format keeps about each row's quantization.
  int64_t rows;       // Rows of x, not counting planes.
  Range chunks;
  float* sums;  // [row][32]
  Visit visit;
  int64_t tiles;  // How many tiles read this slice of the panel.
  void* saved;    // Room for this slice of the panel, decoded.
};

// A GEMM kernel for one weight format. It is constructed from the weight and the dtype of x.
template <class F>
concept Format = std::constructible_from<F, const PitonWeight&, PitonDtype> &&
                 // `Element` is the type in which x is packed. A `Cursor` is a position in a panel.
                 requires(const F format, const TileSlice<typename F::Element>& slice,
                          typename F::Cursor cursor, Row x, int64_t matrix, int64_t panel,
                          int64_t chunk, int64_t row, float* buffer, Prefetcher& ahead) {
                   // The bytes of 32 k of a panel, and of each step in which they are read.
                   { F::kChunkBytes } -> std::convertible_to<int64_t>;
                   { F::kStepBytes } -> std::convertible_to<int64_t>;
                   // The most rows of a tile, which is more than kTileRows only on a matrix unit.
                   { format.tile_rows } -> std::convertible_to<int64_t>;
                   // How many rows of a tile stand for one row of x.
                   { format.planes } -> std::convertible_to<int64_t>;
                   // How many chunks a slice of K must keep together.
                   { format.subgroup_chunks } -> std::convertible_to<int64_t>;
                   // The floats of `act_scales` that each row of a tile needs.
                   { format.act_scale_floats } -> std::convertible_to<int64_t>;
                   // Returns a cursor for the slices of a panel from this chunk on.
                   { format.open(panel, chunk) } -> std::same_as<typename F::Cursor>;
                   // Packs x: `prepare` once for each row, then `gather` for each slice of that
                   // row.
                   format.gather(format.prepare(x, matrix, buffer), slice, row);
                   // Writes the product of the slice with the panel to `slice.sums`.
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
        byte_scales_(weight.quantization.byte_scales),
        group_size_(weight.quantization.group_size),
        index_(panel * num_groups_of(weight) * kPanel),
        left_(group_size_) {}

  // Returns the cursor at `k`. This cursor must be at the panel's start.
  PITON_INLINE Scales from(int64_t k) const {
    Scales later = *this;
    later.index_ += k / group_size_ * kPanel;
    later.left_ -= k % group_size_;
    return later;
  }

  // Advances by `count` k, which must not pass the end of the quantization group.
  PITON_INLINE void skip(int64_t count) {
    if ((left_ -= count) > 0) return;
    left_ = group_size_;
    index_ += kPanel;
  }

  PITON_INLINE bool has_zeros() const { return zeros_; }
  PITON_INLINE void read_scales(Floats (&to)[kVectors]) const {
    if (!byte_scales_) return read(scales_, to);
    const uint8_t* from = static_cast<const uint8_t*>(scales_) + index_;
    prefetch_at(from, 1024);
    PITON_UNROLL for (int v = 0; v < kVectors; ++v) {
      to[v] = from_float16(load_bytes(from + v * kLanes) << 7);
    }
  }
  PITON_INLINE void read_zeros(Floats (&to)[kVectors]) const { read(zeros_, to); }

 private:
  PITON_INLINE void read(const void* table, Floats (&to)[kVectors]) const {
    with_dtype(dtype_, [&]<class T>() {
      const T* from = static_cast<const T*>(table) + index_;
      prefetch_at(from, 1024);
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) to[v] = load(from + v * kLanes);
    });
  }

  const void *scales_, *zeros_;
  PitonDtype dtype_;
  bool byte_scales_;
  int64_t group_size_, index_, left_;
};

}  // namespace piton::PITON_ISA
