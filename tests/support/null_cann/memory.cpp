// The NPU's memory, and copies to and from it. Device memory is address space that nothing touches.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "trace.h"

namespace null_cann {
namespace {

constexpr int kOutOfMemory = 207001, kBlockingCopyInCapture = 107030;
// What an NPU of 64 GB offers a process.
constexpr size_t kCapacity = size_t{61} << 30;
constexpr size_t kMaxTableBytes = 4096;

size_t used = 0;

std::map<const char*, size_t>& ranges() {
  static auto* by_start = new std::map<const char*, size_t>;
  return *by_start;
}

void* reserve(size_t size) {
  void* start = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ranges()[static_cast<char*>(start)] = size;
  return start;
}

bool take(size_t size, const char* name) {
  if (size > kCapacity - used) return false;
  used += size;
  record("memory", name, std::to_string(size));
  return true;
}

// Small tables that a blocking copy has brought to the NPU, such as vLLM's expert map, which the
// host reads back while it loads a model.
std::map<const void*, std::string>& tables() {
  static auto* by_start = new std::map<const void*, std::string>;
  return *by_start;
}

void copy(const char* kind, void* target, const void* source, size_t size) {
  const auto side = [](const void* address) { return is_on_device(address) ? "npu" : "host"; };
  record(kind, std::string(side(source)) + " to " + side(target), std::to_string(size));
  if (!is_on_device(target)) std::memset(target, 0, size);
}

}  // namespace

bool is_on_device(const void* address) {
  const auto guard = lock();
  const auto* byte = static_cast<const char*>(address);
  auto range = ranges().upper_bound(byte);
  return range != ranges().begin() && (--range, byte < range->first + range->second);
}

extern "C" {

int aclrtGetMemInfo(int, size_t* free, size_t* total) {
  *free = kCapacity - used, *total = kCapacity;
  return 0;
}

int aclrtMalloc(void** start, size_t size, int) {
  const auto guard = lock();
  if (!take(size, "aclrtMalloc")) return kOutOfMemory;
  *start = reserve(size);
  return 0;
}

int aclrtMallocAlign32(void** start, size_t size, int policy) {
  return aclrtMalloc(start, size, policy);
}

int aclrtFree(char* start) {
  const auto guard = lock();
  const size_t size = ranges().extract(start).mapped();
  used -= size;
  return munmap(start, size);
}

// These three are what the allocator's expandable segments are made of.
int aclrtReserveMemAddress(void** start, size_t size) {
  const auto guard = lock();
  *start = reserve(size);
  return 0;
}

int aclrtMallocPhysical(size_t** pages, size_t size) {
  const auto guard = lock();
  if (!take(size, "aclrtMallocPhysical")) return kOutOfMemory;
  *pages = new size_t(size);
  return 0;
}

int aclrtFreePhysical(size_t* pages) {
  const auto guard = lock();
  used -= *pages;
  delete pages;
  return 0;
}

int aclrtMallocHost(void** start, size_t size) {
  record("memory", "aclrtMallocHost", std::to_string(size));
  return (*start = std::calloc(size + 1, 1)) ? 0 : kOutOfMemory;
}

int aclrtMallocHostWithCfg(void** start, size_t size) { return aclrtMallocHost(start, size); }

int aclrtFreeHost(void* start) {
  std::free(start);
  return 0;
}

int aclrtPointerGetAttributes(const void* address, uint32_t location[2]) {
  location[0] = 0, location[1] = is_on_device(address);
  return 0;
}

int aclrtMemcpy(void* target, size_t, const void* source, size_t size) {
  const auto guard = lock();
  copy("blocking copy", target, source, size);
  if (!is_on_device(source) && size <= kMaxTableBytes) {
    tables()[target].assign(static_cast<const char*>(source), size);
  } else if (!is_on_device(target) && tables()[source].size() == size) {
    std::memcpy(target, tables()[source].data(), size);
  }
  return phase() == Phase::kCapture ? kBlockingCopyInCapture : 0;
}

int aclrtMemcpyAsync(void* target, size_t, const void* source, size_t size) {
  copy("copy", target, source, size);
  return 0;
}

int aclrtMemcpyAsyncWithCondition(void* target, size_t room, const void* source, size_t size) {
  return aclrtMemcpyAsync(target, room, source, size);
}

}  // extern "C"
}  // namespace null_cann
