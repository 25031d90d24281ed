// The shared memory through which the ranks of one host run collectives.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace piton {

// Thrown by a barrier when another rank's process has ended.
struct PeerLost : std::exception {};

}  // namespace piton

// One rank's view of a file that all ranks of a group map.
//
// In each round a rank fills its slot, waits at the barrier, and reads the other ranks' slots.
// Rounds alternate between two slots. Two are enough, since no rank passes a barrier before all
// have read the previous round.
struct PitonLink {
  static constexpr int64_t kSlotBytes = 1 << 20;
  static int64_t file_bytes(int64_t size) { return size * sizeof(Mailbox); }

  // `file` is a descriptor that this rank opened itself, of a file that starts as zeros. The link
  // duplicates it.
  PitonLink(int file, int64_t rank, int64_t size);
  PitonLink(const PitonLink&) = delete;
  ~PitonLink();

  std::byte* next_slot() { return mailboxes_[rank].slots[(round_ + 1) % 2]; }
  // Waits for all ranks, and starts the next round. Throws PeerLost if one has ended.
  void barrier();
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
