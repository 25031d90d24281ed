// Busy-waiting for the thread pool and the shared-memory collectives.
#pragma once

#include <chrono>
#include <thread>

namespace piton {

// Longer than the engine's work between two steps, so that threads sleep only when it is idle.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins for some microseconds, and returns whether the condition came true.
template <class Condition>
bool spin_briefly(const Condition& holds) {
  for (int spin = 0; spin < 256; ++spin) {
    if (holds()) return true;
    relax();
  }
  return false;
}

// Spins for up to kSpinTime, and returns whether the condition came true. It yields between bursts,
// because the API server may be waiting for this core.
template <class Condition>
bool spin_until(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    if (spin_briefly(holds)) return true;
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace piton
