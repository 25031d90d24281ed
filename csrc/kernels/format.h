// What the multiply asks of a weight format, and what the formats share.
//
// A format is made from the weight and the type of x. It has:
//   Element      the type in which a tile holds its rows
//   Cursor       a place in a panel, from open(panel)
//   kChunkBytes  of 32 depths of a panel, which it reads in steps of kStepBytes
//   planes       how many rows of a tile stand for one row of x
//   unit         the chunks that a slice of the depth must not split
//   note_floats  how much it keeps about each row of a tile, beside its elements
//   prepare(x, matrix, buffer), then gather(prepared, piece, row) for each slice of a row of x
//   multiply(piece, cursor, prefetcher)
#pragma once

#include "kernels/tile.h"
#include "weights/quantized.h"

namespace piton::PITON_ISA {

// Whether other tiles take the same piece of a panel, and whether one has already.
enum class Turn { kOnly, kFirst, kLater };

// One tile's rows over one slice of the depth.
template <class Element>
struct Piece {
  Element* x;  // [chunk][row][32]
  float* notes;
  int64_t rows;  // Of x, whatever the planes.
  Share chunks;
  float* sums;  // [row][32], to be added to unless the chunks are the first.
  Turn turn;
  void* saved;  // Room for the piece of the panel in bfloat16.
};

// Goes down the scales and zeros of one panel.
class Scales {
 public:
  Scales() = default;
  Scales(const PitonWeight& weight, int64_t panel)
      : scales_(weight.quantization.scales),
        zeros_(weight.quantization.zeros),
        type_(weight.type),
        group_chunks_(weight.quantization.group / kPanel),
        index_(panel * groups_of(weight) * kPanel),
        chunks_left_(group_chunks_) {}

  // At this chunk, from the panel's start.
  PITON_INLINE Scales from(int64_t chunk) const {
    Scales later = *this;
    later.index_ += chunk / group_chunks_ * kPanel;
    later.chunks_left_ -= chunk % group_chunks_;
    return later;
  }

  // At most to the end of the group.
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
    with_type(type_, [&]<class T>() {
      const T* from = static_cast<const T*>(table) + index_;
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + 1024));
      PITON_UNROLL for (int v = 0; v < kVectors; ++v) to[v] = load(from + v * kLanes);
    });
  }

  const void *scales_, *zeros_;
  PitonType type_;
  int64_t group_chunks_, index_, chunks_left_;
};

}  // namespace piton::PITON_ISA
