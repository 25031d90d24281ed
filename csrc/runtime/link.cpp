#include "runtime/link.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

#include "runtime/spin.h"

namespace {

// Each rank locks the byte at its rank number. Linux releases the lock however the process ends.
flock byte_lock(int64_t rank) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

PitonLink::PitonLink(int file, int64_t rank, int64_t size)
    : rank(rank), size(size), file_(fcntl(file, F_DUPFD_CLOEXEC, 0)) {
  flock lock = byte_lock(rank);
  void* memory = MAP_FAILED;
  if (fcntl(file_, F_OFD_SETLK, &lock) == 0) {
    memory = mmap(nullptr, file_bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  }
  if (memory == MAP_FAILED) {
    const int cause = errno;
    close(file_);
    throw std::system_error(cause, std::generic_category(), "the shared memory does not map");
  }
  mailboxes_ = static_cast<Mailbox*>(memory);
}

PitonLink::~PitonLink() {
  munmap(mailboxes_, file_bytes(size));
  close(file_);
}

void PitonLink::barrier() {
  mailboxes_[rank].round.store(++round_, std::memory_order_release);
  for (int64_t peer = 0; peer < size; ++peer) {
    const auto has_arrived = [&] {
      return mailboxes_[peer].round.load(std::memory_order_acquire) >= round_;
    };
    if (piton::spin_until(has_arrived)) continue;
    for (; !has_arrived(); usleep(50)) {
      if (!is_alive(peer) && !has_arrived()) throw piton::PeerLost();
    }
  }
}

bool PitonLink::is_alive(int64_t peer) const {
  flock lock = byte_lock(peer);
  return fcntl(file_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}
