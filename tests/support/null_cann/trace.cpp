// Writes the log: one tab-separated line for each call, to a file for each process.
#include "trace.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace null_cann {

std::unique_lock<std::recursive_mutex> lock() {
  // Never destroyed: torch-npu still calls CANN while the process exits.
  static auto* mutex = new std::recursive_mutex;
  return std::unique_lock(*mutex);
}

Handle new_handle() {
  static Handle last = 0;
  const auto guard = lock();
  return last += 64;
}

Phase& phase() {
  static Phase current = Phase::kDirect;
  return current;
}

bool is_logging() { return std::getenv("NULL_CANN_LOGS") != nullptr; }

void record(const char* kind, const std::string& name, const std::string& details) {
  static FILE* file = nullptr;
  static pid_t opened_by = 0;
  static const char* const kPhases[] = {"direct", "capture", "update"};
  if (!is_logging()) return;
  const auto guard = lock();
  if (opened_by != getpid()) {
    opened_by = getpid();
    const auto path = std::getenv("NULL_CANN_LOGS") + ("/" + std::to_string(opened_by));
    file = std::fopen(path.c_str(), "a");
  }
  std::fprintf(file, "%s\t%s\t%s\t%d\t%s\n", kind, name.c_str(), kPhases[int(phase())], gettid(),
               details.c_str());
  std::fflush(file);
}

}  // namespace null_cann

// For the generated entry points, and for tests that label a part of the log.
extern "C" long null_cann_record(const char* kind, const char* name) {
  null_cann::record(kind, name);
  return 0;
}
