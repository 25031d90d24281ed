// One product of the multiply, as tasks for the threads.
//
// Its rows are first copied into tiles. A task then multiplies them with a few panels and writes
// their columns of `out`. It goes down the depth in slices, so that a slice of the rows stays in
// the L2 cache while each piece of a panel is read from memory once.
#pragma once

#include "kernels/format.h"
#include "kernels/functions.h"
#include "kernels/gemm.h"

namespace piton::PITON_ISA {

template <class Format>
class Slab {
 public:
  // Tries for `tasks_per_thread`, which leaves the threads something to steal.
  Slab(const Format& format, const PitonWeight& weight, const Product& product, PitonGate gate,
       int64_t threads, int64_t tasks_per_thread)
      : format_(format),
        weight_(weight),
        product_(product),
        gate_(gate),
        rows_(product.rows),
        chunks_(ceil_div(weight.depth, kPanel)),
        units_(ceil_div(chunks_, format.unit)),
        tiles_(ceil_div(rows_, kTileRows / format.planes)),
        visits_(tiles_ * passes_for(ceil_div(rows_, tiles_) * format.planes)),
        // A single visit uses nothing twice, so it streams each panel whole.
        slices_(visits_ == 1 ? 1 : ceil_div(units_, units_per_slice())),
        parts_(gate.activation == PITON_IDENTITY ? 1 : 2),
        out_panels_(ceil_div(product.out.width, kPanel)),
        first_panel_(product.matrix * ceil_div(weight.columns, kPanel)),
        tasks_(count_tasks(threads, tasks_per_thread)) {}

  int64_t tiles() const { return tiles_; }
  int64_t tasks() const { return tasks_; }

  int64_t floats() const {
    return x_floats() + padded(rows_ * format_.planes * format_.note_floats);
  }
  int64_t thread_floats() const {
    return std::max(kTaskPanels * rows_ * kPanel + kSavedFloats, 2 * chunks_ * kPanel);
  }
  void place(float* memory) { memory_ = memory; }

  void gather(int64_t tile, float* scratch) const {
    const Share rows(rows_, tiles_, tile);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Row x(product_.x, product_.picks ? product_.picks[row] : row);
      const auto prepared = format_.prepare(x, product_.matrix, scratch);
      for (int64_t slice = 0; slice < slices_; ++slice) {
        format_.gather(prepared, piece_of(chunks_of(slice), rows), row - rows.begin);
      }
    }
  }

  void multiply(int64_t task, float* scratch) const {
    const Share columns(out_panels_, tasks_, task);
    const int64_t panels = columns.size() * parts_;
    typename Format::Cursor cursors[kTaskPanels];
    for (int64_t i = 0; i < panels; ++i) cursors[i] = format_.open(panel_of(columns, i));

    for (int64_t slice = 0; slice < slices_; ++slice) {
      const Share chunks = chunks_of(slice);
      const bool last_slice = slice + 1 == slices_;
      for (int64_t i = 0; i < panels; ++i) {
        float* sums = scratch + i * rows_ * kPanel;
        Prefetcher ahead = prefetcher_for(columns, i, chunks);
        for (int64_t tile = 0; tile < tiles_; ++tile) {
          const Share rows(rows_, tiles_, tile);
          Piece<Element> piece = piece_of(chunks, rows);
          piece.sums = sums + rows.begin * kPanel;
          piece.turn = tiles_ == 1 ? Turn::kOnly : tile == 0 ? Turn::kFirst : Turn::kLater;
          piece.saved = scratch + kTaskPanels * rows_ * kPanel;
          format_.multiply(piece, cursors[i], ahead);
          // Tile by tile, so that the stores to `out` drain while the next tile computes.
          if (last_slice && (i + 1) % parts_ == 0) finish(rows, columns.begin + i / parts_, sums);
        }
      }
    }
  }

 private:
  using Element = Format::Element;

  static constexpr int64_t kSliceBytes = 2048;  // Of one row.
  static constexpr int64_t kSavedFloats = kSliceBytes / 4 * kPanel;
  static constexpr int64_t kTaskPanels = 8;
  static constexpr int64_t kStreamAheadBytes = 3072;

  int64_t units_per_slice() const {
    return kSliceBytes / (format_.planes * format_.unit * kPanel * int64_t{sizeof(Element)});
  }

  int64_t count_tasks(int64_t threads, int64_t tasks_per_thread) const {
    const int64_t per_task = visits_ == 1 ? 1 : kTaskPanels / parts_;
    const int64_t per_thread = ceil_div(ceil_div(out_panels_, per_task), threads);
    return std::min(out_panels_, std::max(per_thread, tasks_per_thread) * threads);
  }

  int64_t x_floats() const {
    return padded(rows_ * format_.planes * chunks_ * kPanel * sizeof(Element) / sizeof(float));
  }

  Share chunks_of(int64_t slice) const {
    Share chunks(units_, slices_, slice);
    chunks.begin *= format_.unit;
    chunks.end = std::min(chunks.end * format_.unit, chunks_);
    return chunks;
  }

  // The elements lie as [slice][tile][chunk][row][32].
  Piece<Element> piece_of(Share chunks, Share rows) const {
    const int64_t before = (chunks.begin * rows_ + rows.begin * chunks.size()) * format_.planes;
    return {.x = reinterpret_cast<Element*>(memory_) + before * kPanel,
            .notes = memory_ + x_floats() + rows.begin * format_.planes * format_.note_floats,
            .rows = rows.size(),
            .chunks = chunks};
  }

  // A task's i-th panel. That of a gate comes just before the one that it scales.
  int64_t panel_of(Share columns, int64_t i) const {
    return first_panel_ + columns.begin + i / parts_ + i % parts_ * out_panels_;
  }

  const std::byte* address_of(int64_t panel, int64_t chunk) const {
    return static_cast<const std::byte*>(weight_.panels) +
           (panel * chunks_ + chunk) * Format::kChunkBytes;
  }

  // A stream looks a little ahead. Several visits bring in the next piece between them.
  Prefetcher prefetcher_for(Share columns, int64_t i, Share chunks) const {
    if (visits_ == 1) {
      Prefetcher ahead(address_of(panel_of(columns, i), 0), Format::kStepBytes);
      ahead.at += kStreamAheadBytes;
      return ahead;
    }
    const int64_t panels = columns.size() * parts_;
    const std::byte* next = i + 1 < panels ? address_of(panel_of(columns, i + 1), chunks.begin)
                            : chunks.end == chunks_ ? address_of(panel_of(columns, panels), 0)
                                                    : address_of(panel_of(columns, 0), chunks.end);
    return {next, ceil_div(Format::kStepBytes, visits_)};
  }

  // Writes one panel of `out` from its sums [row][32], just before which lie those of any gate.
  void finish(Share rows, int64_t panel, const float* sums) const {
    const PitonGate gate = gate_;
    const Row bias(product_.bias);
    const float* own_bias = weight_.quantization.bias;
    const auto biased = [&](const float* from, int64_t column) {
      Floats sum = load(from);
      if (own_bias) sum += load(own_bias + first_panel_ * kPanel + column);
      return bias ? sum + bias.load(column) : sum;
    };
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Row out(product_.out, row);
      PITON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        const float* from = sums + row * kPanel + lane;
        const int64_t at = panel * kPanel + lane;
        if (gate.activation == PITON_IDENTITY) {
          out.store(at, biased(from, at));
          continue;
        }
        // Both are rounded, as a separate activation would find them.
        Floats opening = out.round(biased(from - rows_ * kPanel, at));
        Floats up = out.round(biased(from, out_panels_ * kPanel + at));
        if (gate.limit != 0) {
          opening = min(splat(gate.limit), opening);
          up = min(splat(gate.limit), max(splat(-gate.limit), up));
        }
        if (gate.shift != 0) up += gate.shift;
        out.store(at, activated(gate.activation, opening) * up);
      }
    }
  }

  const Format& format_;
  const PitonWeight& weight_;
  const Product& product_;
  const PitonGate gate_;
  const int64_t rows_, chunks_, units_, tiles_, visits_, slices_;
  const int64_t parts_, out_panels_, first_panel_, tasks_;
  float* memory_ = nullptr;
};

}  // namespace piton::PITON_ISA
