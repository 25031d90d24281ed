// What the driver says of its NPUs and of CANN, and HCCL's communicators.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "trace.h"

namespace null_cann {
namespace {

constexpr int kNoContext = 107002, kNumDevices = 32, kNumCores = 24;

int current_device = -1;

int write_version(char* text) {
  std::strcpy(text, "9.1.0");
  return 0;
}

template <typename Value>
int answer(Value* target, Value value) {
  *target = value;
  return 0;
}

}  // namespace

extern "C" {

const char* aclrtGetSocName() { return std::getenv("NULL_CANN_SOC"); }
const char* aclGetRecentErrMsg() { return ""; }
int aclsysGetCANNVersion(int, char* text) { return write_version(text); }
int aclsysGetVersionStr(char*, char* text) { return write_version(text); }

int aclrtGetDeviceCount(int* count) { return answer(count, kNumDevices); }
int aclrtSetDevice(int device) { return answer(&current_device, device); }
int aclrtGetCurrentContext(Handle* context) { return answer(context, Handle{1}); }
int aclrtGetLogicDevIdByUserDevId(int device, int* logical) { return answer(logical, device); }
int aclrtGetDeviceResLimit(int, int, int* limit) { return answer(limit, kNumCores); }
int aclrtGetDeviceInfo(int, int, int64_t* value) { return answer(value, int64_t{kNumCores}); }

int aclrtGetDevice(int* device) {
  return current_device < 0 ? kNoContext : answer(device, current_device);
}

int aclrtGetPrimaryCtxState(int device, uint32_t*, int* is_active) {
  return answer(is_active, int(device == current_device));
}

// The number of options that a communicator takes. The wheel needs more than it knows of.
uint32_t HcclGetCommConfigCapability() { return 64; }

int HcclCommInitRootInfo(uint32_t, void*, uint32_t, Handle* communicator) {
  return answer(communicator, new_handle());
}

int HcclCommInitRootInfoConfig(uint32_t, void*, uint32_t, void*, Handle* communicator) {
  return answer(communicator, new_handle());
}

int HcclGetCommName(Handle communicator, char* name) {
  std::sprintf(name, "hccl_%lu", communicator);
  return 0;
}

int HcclGetCommAsyncError(Handle, int* error) { return answer(error, 0); }

}  // extern "C"
}  // namespace null_cann
