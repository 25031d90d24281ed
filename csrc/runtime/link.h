#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace piton {

struct PeerLost : std::exception {};

}  // namespace piton

// The ranks of one group on one host, meeting in a file that they all map.
//
// In each round a rank fills its slot, meets the others, and reads theirs. Rounds alternate between
// two slots. That is enough: a rank cannot pass a meeting before all have read the round before.
struct PitonLink {
  static constexpr int64_t kSlotBytes = 1 << 20;
  static int64_t file_bytes(int64_t size) { return size * sizeof(Mailbox); }

  // `file` is this rank's own opening of the file, which must start out as zeros. It is duplicated.
  PitonLink(int file, int64_t rank, int64_t size);
  PitonLink(const PitonLink&) = delete;
  ~PitonLink();

  std::byte* next_slot() { return mailboxes_[rank].slots[(round_ + 1) % 2]; }
  // Throws PeerLost if a rank that has not come has ended.
  void meet();
  std::byte* slot_of(int64_t peer) { return mailboxes_[peer].slots[round_ % 2]; }

  const int64_t rank, size;

 private:
  struct Mailbox {
    alignas(4096) std::atomic<uint64_t> round;
    alignas(4096) std::byte slots[2][kSlotBytes];
  };

  bool is_alive(int64_t peer) const;

  int file_;
  Mailbox* mailboxes_;
  uint64_t round_ = 0;
};
