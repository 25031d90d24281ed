// Collectives between the ranks of one host. Sums run in the order of the ranks, so all get the
// same bits.
#include <algorithm>

#include "kernels/kernels.h"
#include "kernels/row.h"
#include "runtime/link.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kTaskBytes = 64 << 10;

std::byte* piece(const PitonPieces& pieces, int64_t row, int64_t rank) {
  return static_cast<std::byte*>(pieces.data) + row * pieces.row_stride + rank * pieces.rank_stride;
}

// As much of an exchange as fits in a slot: some bytes of each piece of some rows.
class Round {
 public:
  Round(PitonRuntime& runtime, const PitonExchange& args, int64_t first_row, int64_t rows,
        int64_t at, int64_t bytes)
      : runtime_(runtime),
        args_(args),
        link_(*args.link),
        first_row_(first_row),
        rows_(rows),
        at_(at),
        bytes_(bytes),
        parts_(args.scatters ? link_.size : 1) {}

  void run() {
    if (args_.product.x.data) {
      multiply_into_slot();
    } else {
      each_row([&](int64_t row) { post(row); });
    }
    link_.meet();
    each_row([&](int64_t row) { args_.sums ? add_up(row) : line_up(row); });
  }

 private:
  void multiply_into_slot() {
    PitonLinear product = args_.product;
    product.x = starting_at(product.x, first_row_);
    product.out = rows_at(link_.next_slot(), args_.type, 1, product.out.width);
    linear(runtime_, product, rows_);
  }

  void post(int64_t row) {
    for (int64_t part = 0; part < parts_; ++part) {
      if (args_.scatters && !goes(row, part, link_.rank)) continue;
      std::memcpy(link_.next_slot() + (row * parts_ + part) * bytes_,
                  piece(args_.in, first_row_ + row, part) + at_, bytes_);
    }
  }

  void line_up(int64_t row) {
    for (int64_t peer = 0; peer < link_.size; ++peer) {
      if (!goes(row, peer, link_.rank)) continue;
      if (args_.ring && (peer + 1) % link_.size != link_.rank) continue;
      std::memcpy(piece(args_.out, first_row_ + row, peer) + at_, posted(row, peer), bytes_);
    }
  }

  void add_up(int64_t row) {
    constexpr int64_t kVectors = 16;
    const Row out(piece(args_.out, first_row_ + row, 0) + at_, args_.type,
                  bytes_ / size_of(args_.type));
    for (int64_t at = 0; at < out.width; at += kVectors * kLanes) {
      Floats sums[kVectors] = {};
      for (int64_t peer = 0; peer < link_.size; ++peer) {
        if (!goes(row, link_.rank, peer)) continue;
        const Row term(posted(row, peer), out.type, out.width);
        for (int i = 0; i < kVectors; ++i) sums[i] += term.load(at + i * kLanes);
      }
      for (int i = 0; i < kVectors; ++i) out.store(at + i * kLanes, sums[i]);
    }
  }

  std::byte* posted(int64_t row, int64_t peer) {
    return link_.slot_of(peer) + (row * parts_ + (args_.scatters ? link_.rank : 0)) * bytes_;
  }

  // Whether this row of rank `origin` has an expert on rank `owner`. Without experts, all do.
  bool goes(int64_t row, int64_t origin, int64_t owner) const {
    if (!args_.experts) return true;
    const int32_t* own = args_.experts + ((first_row_ + row) * link_.size + origin) * args_.top_k;
    return std::any_of(own, own + args_.top_k, [&](int32_t expert) {
      return expert >= 0 && expert / args_.experts_per_rank == owner;
    });
  }

  void each_row(const auto& body) {
    const int64_t tasks = std::min(rows_, ceil_div(rows_ * bytes_ * link_.size, kTaskBytes));
    runtime_.pool.run(tasks, [&](int64_t task, int) {
      const Share share(rows_, tasks, task);
      for (int64_t row = share.begin; row < share.end; ++row) body(row);
    });
  }

  PitonRuntime& runtime_;
  const PitonExchange& args_;
  PitonLink& link_;
  const int64_t first_row_, rows_, at_, bytes_, parts_;
};

}  // namespace

void exchange(PitonRuntime& runtime, const PitonExchange& args, int64_t rows) {
  const int64_t room = PitonLink::kSlotBytes / (args.scatters ? args.link->size : 1) / 64 * 64;
  const int64_t span = std::min(args.bytes, room), band = room / span;
  for (int64_t row = 0; row < rows; row += band) {
    for (int64_t at = 0; at < args.bytes; at += span) {
      Round(runtime, args, row, std::min(band, rows - row), at, std::min(span, args.bytes - at))
          .run();
    }
  }
}

void broadcast(PitonRuntime&, const PitonBroadcast& args, int64_t) {
  PitonLink& link = *args.link;
  for (int64_t at = 0; at < args.bytes; at += PitonLink::kSlotBytes) {
    const int64_t bytes = std::min(PitonLink::kSlotBytes, args.bytes - at);
    if (link.rank == args.root) std::memcpy(link.next_slot(), args.data + at, bytes);
    link.meet();
    if (link.rank != args.root) std::memcpy(args.data + at, link.slot_of(args.root), bytes);
  }
}

}  // namespace piton::PITON_ISA
