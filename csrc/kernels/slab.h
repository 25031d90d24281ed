// The GEMM's blocking: one slab, out [M <= kSlabRows, N] = x [M, K] W^T, as tasks for the threads.
//
// First the rows of x are packed into tiles of up to kTileRows. Then each task multiplies all tiles
// with up to kTaskPanels panels, and writes their columns of `out`. A task goes along K in slices,
// so that a slice of x stays in the L2 cache while each weight is read from memory once. Its loops,
// from the outside in, are: slices of K, panels of N, tiles of M.
//
// Each slice is summed from zero, and the slices are added in order. So a narrow GEMM can give each
// slice of a panel to another thread (split-K), and still has the same bits.
#pragma once

#include <atomic>

#include "kernels/epilogue.h"
#include "kernels/format.h"
#include "kernels/gemm.h"

namespace piton::PITON_ISA {

template <Format F>
class Slab {
 public:
  Slab(const F& format, const PitonWeight& weight, const GemmProblem& problem, PitonGate gate)
      : format_(format),
        weight_(weight),
        problem_(problem),
        gate_(gate),
        rows_(problem.rows),
        chunks_(ceil_div(weight.k, kPanel)),
        subgroups_(ceil_div(chunks_, format.subgroup_chunks)),
        tiles_(ceil_div(rows_, format.tile_rows / format.planes)),
        // A visit is one pass of one tile. With a single visit, as in decode, nothing is read
        // twice.
        visits_(tiles_ * passes_of(ceil_div(rows_, tiles_) * format.planes)),
        slices_(ceil_div(subgroups_, subgroups_per_slice())),
        parts_(has_gate_projection(gate) ? 2 : 1),
        out_panels_(ceil_div(problem.out.width, kPanel)),
        first_panel_(problem.matrix * ceil_div(weight.n, kPanel)) {}

  int64_t rows() const { return rows_; }
  int64_t tasks() const { return tasks_; }
  int64_t min_tasks() const {
    return ceil_div(out_panels_, visits_ == 1 ? 1 : kTaskPanels / parts_);
  }

  // Makes about `tasks` tasks of whole panels.
  void split_columns(int64_t tasks) { tasks_ = std::clamp(tasks, min_tasks(), out_panels_); }
  // Makes a task of each slice of each panel.
  void split_slices() {
    splits_k_ = slices_ > 1;
    tasks_ = out_panels_ * slices_;
  }

  int64_t floats() const {
    const int64_t partials = tasks_ * parts_ * rows_ * kPanel + padded(out_panels_);
    return x_floats() + act_scale_floats() + splits_k_ * partials;
  }
  int64_t thread_floats() const {
    return std::max(kTaskPanels * rows_ * kPanel + kSavedFloats, 2 * chunks_ * kPanel);
  }
  void place(float* memory) {
    memory_ = memory;
    if (splits_k_) std::fill_n(finished_slices(), out_panels_, 0);
  }

  // Packs one row of x. All rows must be packed before any task multiplies.
  void gather(int64_t row, float* scratch) const {
    const int64_t size = rows_ / tiles_, taller = rows_ % tiles_;
    const Range rows =
        tile_rows(row < taller * (size + 1) ? row / (size + 1) : (row - taller) / size);
    const Row x(problem_.x, problem_.row_indices ? problem_.row_indices[row] : row);
    const auto prepared = format_.prepare(x, problem_.matrix, scratch);
    for (int64_t slice = 0; slice < slices_; ++slice) {
      format_.gather(prepared, tile_slice_of(chunks_of(slice), rows), row - rows.begin);
    }
  }

  void multiply(int64_t task, float* scratch) const {
    if (splits_k_) return multiply_slice(task / slices_, task % slices_, scratch);
    const Range columns(out_panels_, tasks_, task);
    const int64_t panels = columns.size() * parts_;
    typename F::Cursor cursors[kTaskPanels];
    for (int64_t i = 0; i < panels; ++i) cursors[i] = format_.open(panel_of(columns, i), 0);

    for (int64_t slice = 0; slice < slices_; ++slice) {
      const Range chunks = chunks_of(slice);
      for (int64_t i = 0; i < panels; ++i) {
        float* sums = scratch + i * rows_ * kPanel;
        const bool is_complete = slice + 1 == slices_ && (i + 1) % parts_ == 0;
        Prefetcher ahead = prefetcher_for(columns, i, chunks);
        for (int64_t tile = 0; tile < tiles_; ++tile) {
          const Range rows = tile_rows(tile);
          alignas(64) float later[kMatrixRows * kPanel];
          float* total = sums + rows.begin * kPanel;
          multiply_tile(rows, chunks, cursors[i], ahead, slice == 0 ? total : later, scratch);
          if (slice > 0) add(later, rows.size(), total);
          // Tile by tile, so that the stores to `out` drain while the next tile computes.
          if (is_complete) finish(rows, columns.begin + i / parts_, sums);
        }
      }
    }
  }

 private:
  using Element = F::Element;

  // Of one packed row of x. A full slab's slice is then 528 KB, sized for the L2 cache. Changing it
  // changes the results' bits.
  static constexpr int64_t kSliceBytes = 2048;
  static constexpr int64_t kSavedFloats = kSliceBytes * kSavedBytesPerK / sizeof(float);
  static constexpr int64_t kTaskPanels = 8;
  // How far ahead decode prefetches the weights, which come from DRAM. A taller tile needs more to
  // hide its arithmetic behind the reads. Tuned on Zen 5 with 4- to 16-bit weights.
  static constexpr int64_t kStreamAheadBytes = 5376, kStreamAheadBytesPerRow = 384;

  static int64_t passes_of(int64_t rows) { return rows > kTileRows ? 1 : passes_for(rows); }

  static void add(const float* from, int64_t rows, float* to) {
    for (int64_t at = 0; at < rows * kPanel; at += kLanes)
      store(to + at, load(to + at) + load(from + at));
  }

  // One task of split-K. Whichever finishes a panel's last slice adds them all.
  void multiply_slice(int64_t column, int64_t slice, float* scratch) const {
    const int64_t slice_floats = parts_ * rows_ * kPanel;
    float* partials = memory_ + x_floats() + act_scale_floats() + padded(out_panels_) +
                      column * slices_ * slice_floats;
    const Range chunks = chunks_of(slice), columns = Range::between(column, column + 1);
    for (int64_t i = 0; i < parts_; ++i) {
      typename F::Cursor cursor = format_.open(panel_of(columns, i), chunks.begin);
      Prefetcher ahead = prefetcher_for(columns, i, chunks);
      float* sums = partials + slice * slice_floats + i * rows_ * kPanel;
      for (int64_t tile = 0; tile < tiles_; ++tile) {
        const Range rows = tile_rows(tile);
        multiply_tile(rows, chunks, cursor, ahead, sums + rows.begin * kPanel, scratch);
      }
    }
    if (++std::atomic_ref(finished_slices()[column]) < slices_) return;
    for (int64_t later = 1; later < slices_; ++later) {
      add(partials + later * slice_floats, parts_ * rows_, partials);
    }
    finish(Range::between(0, rows_), column, partials + (parts_ - 1) * rows_ * kPanel);
  }

  [[gnu::noinline]] void multiply_tile(Range rows, Range chunks, F::Cursor& cursor,
                                       Prefetcher& ahead, float* sums, float* scratch) const {
    TileSlice<Element> slice = tile_slice_of(chunks, rows);
    slice.sums = sums;
    slice.visit = tiles_ == 1 ? Visit::kOnly : rows.begin == 0 ? Visit::kFirst : Visit::kLater;
    slice.tiles = tiles_;
    slice.saved = scratch + kTaskPanels * rows_ * kPanel;
    format_.multiply(slice, cursor, ahead);
  }

  // The taller tiles come first, since AMX is configured anew whenever the height changes.
  Range tile_rows(int64_t tile) const {
    const int64_t size = rows_ / tiles_, taller = rows_ % tiles_;
    const int64_t begin = tile * size + std::min(tile, taller);
    return Range::between(begin, begin + size + (tile < taller));
  }

  int64_t subgroups_per_slice() const {
    return kSliceBytes /
           (format_.planes * format_.subgroup_chunks * kPanel * int64_t{sizeof(Element)});
  }

  // The slab's memory holds these two, and for split-K a counter for each panel and the partials.
  int64_t x_floats() const {
    return padded(rows_ * format_.planes * chunks_ * kPanel * sizeof(Element) / sizeof(float));
  }
  int64_t act_scale_floats() const {
    return padded(rows_ * format_.planes * format_.act_scale_floats);
  }
  int32_t* finished_slices() const {
    return reinterpret_cast<int32_t*>(memory_ + x_floats() + act_scale_floats());
  }

  Range chunks_of(int64_t slice) const {
    Range chunks(subgroups_, slices_, slice);
    chunks.begin *= format_.subgroup_chunks;
    chunks.end = std::min(chunks.end * format_.subgroup_chunks, chunks_);
    return chunks;
  }

  // The packed x is laid out as [slice][tile][chunk][row][32].
  TileSlice<Element> tile_slice_of(Range chunks, Range rows) const {
    const int64_t before = (chunks.begin * rows_ + rows.begin * chunks.size()) * format_.planes;
    return {
        .x = reinterpret_cast<Element*>(memory_) + before * kPanel,
        .act_scales = memory_ + x_floats() + rows.begin * format_.planes * format_.act_scale_floats,
        .rows = rows.size(),
        .chunks = chunks};
  }

  // Returns a task's i-th panel. A gate's panel comes just before the matching up panel.
  int64_t panel_of(Range columns, int64_t i) const {
    return first_panel_ + columns.begin + i / parts_ + i % parts_ * out_panels_;
  }

  const std::byte* address_of(int64_t panel, int64_t chunk) const {
    return static_cast<const std::byte*>(weight_.panels) +
           (panel * chunks_ + chunk) * F::kChunkBytes;
  }

  // A single visit prefetches a fixed distance ahead. Several visits share the prefetching of the
  // weights that come next.
  Prefetcher prefetcher_for(Range columns, int64_t i, Range chunks) const {
    if (visits_ == 1) {
      Prefetcher ahead(address_of(panel_of(columns, i), chunks.begin), F::kStepBytes);
      ahead.at += kStreamAheadBytes + kStreamAheadBytesPerRow * rows_;
      return ahead;
    }
    const int64_t panels = columns.size() * parts_;
    const std::byte* next = i + 1 < panels ? address_of(panel_of(columns, i + 1), chunks.begin)
                            : chunks.end == chunks_ ? address_of(panel_of(columns, panels), 0)
                                                    : address_of(panel_of(columns, 0), chunks.end);
    return {next, ceil_div(F::kStepBytes, visits_)};
  }

  // Writes one panel of `out` from its sums [row][32]. A gate's sums lie just before `sums`.
  void finish(Range rows, int64_t panel, const float* sums) const {
    const int64_t first = first_panel_ * kPanel, column = panel * kPanel;
    const auto from_first = [=](const float* table) { return table ? table + first : nullptr; };
    write_panel(
        {.out = starting_at(problem_.out, rows.begin),
         .bias = starting_at(problem_.bias, rows.begin),
         .channel_scales = from_first(weight_.quantization.channel_scales),
         .weight_bias = from_first(weight_.quantization.bias),
         .gate = gate_,
         .rows = rows.size(),
         .sums = {sums + rows.begin * kPanel, column + (parts_ - 1) * out_panels_ * kPanel},
         .gate_sums = {parts_ == 2 ? sums + (rows.begin - rows_) * kPanel : nullptr, column}});
  }

  const F& format_;
  const PitonWeight& weight_;
  const GemmProblem& problem_;
  const PitonGate gate_;
  const int64_t rows_, chunks_, subgroups_, tiles_, visits_, slices_;
  const int64_t parts_, out_panels_, first_panel_;
  int64_t tasks_ = 0;
  bool splits_k_ = false;
  float* memory_ = nullptr;
};

}  // namespace piton::PITON_ISA
