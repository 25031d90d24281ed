// Collectives between the ranks of one host, through shared memory: all-reduce, all-gather,
// reduce-scatter, all-to-all, MoE dispatch and combine, ring shift and broadcast. Sums run in rank
// order, so all ranks get the same bits.
#include <algorithm>

#include "kernels/kernels.h"
#include "kernels/row.h"
#include "runtime/link.h"

namespace piton::PITON_ISA {
namespace {

constexpr int64_t kTaskBytes = 64 << 10;

std::byte* piece(const PitonPieces& pieces, int64_t token, int64_t rank) {
  return static_cast<std::byte*>(pieces.data) + token * pieces.row_stride +
         rank * pieces.rank_stride;
}

// As much of a collective as fits in a slot: some bytes of each piece of some tokens.
class Round {
 public:
  Round(PitonRuntime& runtime, const PitonExchange& args, int64_t first_token, int64_t num_tokens,
        int64_t at, int64_t bytes)
      : runtime_(runtime),
        args_(args),
        link_(*args.link),
        first_token_(first_token),
        num_tokens_(num_tokens),
        at_(at),
        bytes_(bytes),
        parts_(args.scatters ? link_.size : 1) {}

  void run() {
    if (args_.gemm.x.data) {
      gemm_into_slot();
    } else {
      for_each_token([&](int64_t token) { post(token); });
    }
    link_.barrier();
    for_each_token([&](int64_t token) { args_.sums ? reduce_token(token) : gather_token(token); });
  }

 private:
  void gemm_into_slot() {
    PitonLinear gemm = args_.gemm;
    gemm.x = starting_at(gemm.x, first_token_);
    gemm.out = rows_at(link_.next_slot(), args_.dtype, 1, gemm.out.width);
    linear(runtime_, gemm, num_tokens_);
  }

  void post(int64_t token) {
    for (int64_t part = 0; part < parts_; ++part) {
      if (args_.scatters && !is_routed(token, part, link_.rank)) continue;
      std::memcpy(link_.next_slot() + (token * parts_ + part) * bytes_,
                  piece(args_.in, first_token_ + token, part) + at_, bytes_);
    }
  }

  void gather_token(int64_t token) {
    for (int64_t peer = 0; peer < link_.size; ++peer) {
      if (!is_routed(token, peer, link_.rank)) continue;
      if (args_.ring && (peer + 1) % link_.size != link_.rank) continue;
      std::memcpy(piece(args_.out, first_token_ + token, peer) + at_, posted(token, peer), bytes_);
    }
  }

  void reduce_token(int64_t token) {
    constexpr int64_t kVectors = 16;
    const Row out(piece(args_.out, first_token_ + token, 0) + at_, args_.dtype,
                  bytes_ / size_of(args_.dtype));
    for (int64_t at = 0; at < out.width; at += kVectors * kLanes) {
      Floats sums[kVectors] = {};
      for (int64_t peer = 0; peer < link_.size; ++peer) {
        if (!is_routed(token, link_.rank, peer)) continue;
        const Row term(posted(token, peer), out.dtype, out.width);
        for (int i = 0; i < kVectors; ++i) sums[i] += term.load(at + i * kLanes);
      }
      for (int i = 0; i < kVectors; ++i) out.store(at + i * kLanes, sums[i]);
    }
  }

  std::byte* posted(int64_t token, int64_t peer) {
    return link_.slot_of(peer) + (token * parts_ + (args_.scatters ? link_.rank : 0)) * bytes_;
  }

  // Whether this token of rank `origin` has an expert on rank `owner`. True outside MoE.
  bool is_routed(int64_t token, int64_t origin, int64_t owner) const {
    if (!args_.topk_ids) return true;
    const int32_t* topk_ids =
        args_.topk_ids + ((first_token_ + token) * link_.size + origin) * args_.top_k;
    return std::any_of(topk_ids, topk_ids + args_.top_k, [&](int32_t expert) {
      return expert >= 0 && expert / args_.experts_per_rank == owner;
    });
  }

  void for_each_token(const auto& body) {
    const int64_t tasks =
        std::min(num_tokens_, ceil_div(num_tokens_ * bytes_ * link_.size, kTaskBytes));
    runtime_.pool.run(tasks, [&](int64_t task, int) {
      const Range tokens(num_tokens_, tasks, task);
      for (int64_t token = tokens.begin; token < tokens.end; ++token) body(token);
    });
  }

  PitonRuntime& runtime_;
  const PitonExchange& args_;
  PitonLink& link_;
  const int64_t first_token_, num_tokens_, at_, bytes_, parts_;
};

}  // namespace

void exchange(PitonRuntime& runtime, const PitonExchange& args, int64_t num_tokens) {
  const int64_t room = PitonLink::kSlotBytes / (args.scatters ? args.link->size : 1) / 64 * 64;
  const int64_t round_bytes = std::min(args.bytes, room), round_tokens = room / round_bytes;
  for (int64_t token = 0; token < num_tokens; token += round_tokens) {
    for (int64_t at = 0; at < args.bytes; at += round_bytes) {
      Round(runtime, args, token, std::min(round_tokens, num_tokens - token), at,
            std::min(round_bytes, args.bytes - at))
          .run();
    }
  }
}

void broadcast(PitonRuntime&, const PitonBroadcast& args, int64_t) {
  PitonLink& link = *args.link;
  for (int64_t at = 0; at < args.bytes; at += PitonLink::kSlotBytes) {
    const int64_t bytes = std::min(PitonLink::kSlotBytes, args.bytes - at);
    if (link.rank == args.root) std::memcpy(link.next_slot(), args.data + at, bytes);
    link.barrier();
    if (link.rank != args.root) std::memcpy(args.data + at, link.slot_of(args.root), bytes);
  }
}

}  // namespace piton::PITON_ISA
