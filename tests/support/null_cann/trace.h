// The log that the parts of the null CANN share. log.py reads it.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>

namespace null_cann {

using Handle = uintptr_t;

// Every entry point that touches shared state holds this.
std::unique_lock<std::recursive_mutex> lock();

Handle new_handle();
bool is_logging();
bool is_on_device(const void* address);

// Appends one line to this process's log, with whether a capture or a task update is under way.
void record(const char* kind, const std::string& name, const std::string& details = "");

enum class Phase { kDirect, kCapture, kUpdate };
Phase& phase();

}  // namespace null_cann
