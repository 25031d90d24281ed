// out = x W^T + bias, optionally through a gate.
//
// Rows are taken a slab at a time and copied into tiles. A task multiplies the slab with a few
// panels and writes their columns of `out`. It goes down the depth in slices, so that a slice of
// the slab stays in the L2 cache while each piece of a panel is read from memory once.
#include "kernels/compressed_reader.h"
#include "kernels/functions.h"
#include "kernels/kernels.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kSlabRows = 264;
constexpr int64_t kSliceBytes = 2048;  // Of one row.
constexpr int64_t kTaskPanels = 8;
constexpr int64_t kTasksPerThread = 16;
constexpr int64_t kStreamAheadBytes = 3072;

// Keeps what it reads as a plain panel, so that only a slab's first tile pays for restoring it.
struct SavingReader {
  PITON_INLINE void next(Step& step) {
    source.next(step);
    PITON_UNROLL for (int v = 0; v < kVectors; ++v) write(saved + 2 * v * kLanes, step[v]);
    saved += kStepWeights;
  }

  CompressedReader source;
  BFloat16* saved;
};

struct TileProduct {
  const void* x;
  int64_t rows, chunks;
  float* sums;
  bool resumes;
};

template <class T, int kRows, class Reader>
[[gnu::noinline]] void multiply_rows(const TileProduct& product, Reader& reader, Prefetcher ahead) {
  Tile<T, kRows> tile;
  product.resumes ? tile.load_from(product.sums) : tile.clear();
  Reader in_registers = reader;
  tile.multiply(static_cast<const Operand<T>*>(product.x), product.chunks, in_registers, ahead);
  reader = in_registers;
  tile.store_to(product.sums);
}

template <class T, class Reader>
void multiply_tile(const TileProduct& product, Reader& reader, Prefetcher ahead) {
  with_rows(product.rows, [&]<int kRows>() { multiply_rows<T, kRows>(product, reader, ahead); });
}

template <class T, class Reader>
class Slab {
 public:
  Slab(PitonRuntime& runtime, const PitonLinear& args, Share rows)
      : runtime_(runtime),
        args_(args),
        first_row_(rows.begin),
        rows_(rows.size()),
        tiles_(ceil_div(rows_, kTileRows)),
        depth_(padded(args.weight.depth)),
        // A single tile uses nothing twice, so it streams each panel whole.
        slices_(tiles_ == 1 ? 1 : ceil_div(depth_ * sizeof(Operand<T>), kSliceBytes)),
        parts_(args.gate == PITON_IDENTITY ? 1 : 2),
        out_panels_(ceil_div(args.out.width, kPanel)),
        tasks_(count_tasks()) {
    const int64_t x_floats = rows_ * depth_ * sizeof(Operand<T>) / sizeof(float);
    const int64_t saved_floats = kCompressed && tiles_ > 1 ? kSliceBytes / 4 * kPanel : 0;
    thread_floats_ = kTaskPanels * rows_ * kPanel + saved_floats;
    float* scratch = runtime.scratch<float>(x_floats + runtime.pool.threads() * thread_floats_);
    x_ = reinterpret_cast<Operand<T>*>(scratch);
    thread_scratch_ = scratch + x_floats;
  }

  void run() const {
    runtime_.pool.run(tiles_, [&](int64_t tile, int) { gather(Share(rows_, tiles_, tile)); });
    runtime_.pool.run(tasks_, [&](int64_t task, int thread) {
      multiply(Share(out_panels_, tasks_, task), thread_scratch_ + thread * thread_floats_);
    });
  }

 private:
  static constexpr bool kCompressed = std::is_same_v<Reader, CompressedReader>;

  int64_t count_tasks() const {
    const int64_t threads = runtime_.pool.threads();
    const int64_t per_task = tiles_ == 1 ? 1 : kTaskPanels / parts_;
    const int64_t per_thread = ceil_div(ceil_div(out_panels_, per_task), threads);
    return std::min(out_panels_, std::max(per_thread, kTasksPerThread) * threads);
  }

  Share chunks_of(int64_t slice) const { return {depth_ / kPanel, slices_, slice}; }

  Operand<T>* tile_of(Share chunks, Share rows) const {
    return x_ + (chunks.begin * rows_ + rows.begin * chunks.size()) * kPanel;
  }

  // A task's i-th panel. That of a gate comes just before the one that it scales.
  int64_t panel_of(Share columns, int64_t i) const {
    return columns.begin + i / parts_ + i % parts_ * out_panels_;
  }

  const std::byte* piece_of(int64_t panel, int64_t chunk) const {
    const int64_t step = (panel * depth_ + chunk * kPanel) / kStepDepth<T>;
    return static_cast<const std::byte*>(args_.weight.panels) + step * Reader::kStepBytes;
  }

  Reader reader_of(int64_t panel) const {
    if constexpr (kCompressed) {
      return {args_.weight, panel};
    } else {
      return {reinterpret_cast<const T*>(piece_of(panel, 0))};
    }
  }

  void gather(Share rows) const {
    for (int64_t slice = 0; slice < slices_; ++slice) {
      const Share chunks = chunks_of(slice);
      for (int64_t row = 0; row < rows.size(); ++row) {
        gather_row<T>(Row(args_.x, first_row_ + rows.begin + row), chunks.begin * kPanel,
                      chunks.size() * kPanel, tile_of(chunks, rows), rows.size(), row);
      }
    }
  }

  void multiply(Share columns, float* scratch) const {
    const int64_t panels = columns.size() * parts_;
    Reader readers[kTaskPanels];
    for (int64_t i = 0; i < panels; ++i) readers[i] = reader_of(panel_of(columns, i));

    for (int64_t slice = 0; slice < slices_; ++slice) {
      const Share chunks = chunks_of(slice);
      const bool last_slice = slice + 1 == slices_;
      for (int64_t i = 0; i < panels; ++i) {
        float* sums = scratch + i * rows_ * kPanel;
        // Tile by tile, so that the stores to `out` drain while the next tile computes.
        const auto after_tile = [&](Share rows) {
          if (last_slice && (i + 1) % parts_ == 0) finish(rows, columns.begin + i / parts_, sums);
        };
        if (tiles_ == 1) {
          Prefetcher ahead(piece_of(panel_of(columns, i), 0), Reader::kStepBytes);
          ahead.at += kStreamAheadBytes;
          multiply_tile<T>({x_, rows_, chunks.size(), sums, false}, readers[i], ahead);
          after_tile(Share(rows_, 1, 0));
          continue;
        }
        const std::byte* next = i + 1 < panels ? piece_of(panel_of(columns, i + 1), chunks.begin)
                                : last_slice   ? piece_of(columns.end, 0)
                                               : piece_of(columns.begin, chunks.end);
        multiply_piece(readers[i], chunks, next, sums, scratch + kTaskPanels * rows_ * kPanel,
                       after_tile);
      }
    }
  }

  // Multiplies every tile with one slice of one panel, while the piece at `next` arrives.
  void multiply_piece(Reader& reader, Share chunks, const std::byte* next, float* sums, void* saved,
                      const auto& after_tile) const {
    Prefetcher ahead(next, ceil_div(Reader::kStepBytes, tiles_));
    const T* plain = static_cast<const T*>(saved);
    if constexpr (!kCompressed) plain = reader.at;

    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const Share rows(rows_, tiles_, tile);
      const TileProduct product{tile_of(chunks, rows), rows.size(), chunks.size(),
                                sums + rows.begin * kPanel, chunks.begin > 0};
      if (tile > 0) {
        PanelReader<T> again{plain};
        multiply_tile<T>(product, again, ahead);
      } else if constexpr (kCompressed) {
        SavingReader saving{reader, static_cast<BFloat16*>(saved)};
        multiply_tile<T>(product, saving, ahead);
        reader = saving.source;
      } else {
        multiply_tile<T>(product, reader, ahead);
      }
      ahead.at += ahead.pace * chunks.size() * kPanel / kStepDepth<T>;
      after_tile(rows);
    }
  }

  // Writes one panel of `out` from its sums [row][32], just before which lie those of any gate.
  void finish(Share rows, int64_t panel, const float* sums) const {
    const PitonActivation gate = args_.gate;
    const Row bias(args_.bias);
    const auto biased = [&](const float* from, int64_t column) {
      return bias ? load(from) + bias.load(column) : load(from);
    };
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Row out(args_.out, first_row_ + row);
      PITON_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        const float* from = sums + row * kPanel + lane;
        const int64_t at = panel * kPanel + lane;
        if (gate == PITON_IDENTITY) {
          out.store(at, biased(from, at));
        } else {
          // Both are rounded, as a separate activation would find them.
          const Floats opening = activated(gate, round_to<T>(biased(from - rows_ * kPanel, at)));
          out.store(at, opening * round_to<T>(biased(from, out.width + at)));
        }
      }
    }
  }

  PitonRuntime& runtime_;
  const PitonLinear& args_;
  const int64_t first_row_, rows_, tiles_, depth_, slices_, parts_, out_panels_, tasks_;
  Operand<T>* x_;  // [slice][tile][chunk][row][32]
  float* thread_scratch_;
  int64_t thread_floats_;
};

}  // namespace

void linear(PitonRuntime& runtime, const PitonLinear& args, int64_t rows) {
  const int64_t slabs = ceil_div(rows, kSlabRows);
  for (int64_t slab = 0; slab < slabs; ++slab) {
    const Share share(rows, slabs, slab);
    if (args.weight.headers) {
      Slab<BFloat16, CompressedReader>(runtime, args, share).run();
    } else {
      with_type(args.weight.type,
                [&]<class T>() { Slab<T, PanelReader<T>>(runtime, args, share).run(); });
    }
  }
}

}  // namespace piton::PITON_ISA
