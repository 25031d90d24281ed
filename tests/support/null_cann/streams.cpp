// Streams, events and ACL graphs.
//
// The NPU here is as slow as it may be: an event is complete only once the host has waited for it,
// or for something later on its stream. So polling hides no sync from the log.
#include <algorithm>
#include <map>
#include <set>

#include "trace.h"

namespace null_cann {
namespace {

constexpr int kSyncInCapture = 107027;

struct Recorded {
  Handle stream = 0;
  uint64_t time = 0;
  bool in_capture = false;
};

struct State {
  uint64_t time = 0;
  std::map<Handle, Recorded> events;
  // By stream: the time up to which the host has waited.
  std::map<Handle, uint64_t> reached;
  Handle graph = 0;
  std::set<Handle> captured_streams;
};

State& state() {
  static auto* only = new State;
  return *only;
}

}  // namespace

extern "C" {

int aclrtCreateStream(Handle* stream) {
  *stream = new_handle();
  return 0;
}

int aclrtCreateStreamWithConfig(Handle* stream) { return aclrtCreateStream(stream); }
int aclrtCreateEventWithFlag(Handle* event) { return aclrtCreateStream(event); }
int aclrtCreateEventExWithFlag(Handle* event) { return aclrtCreateStream(event); }

int aclrtRecordEvent(Handle event, Handle stream) {
  const auto guard = lock();
  state().events[event] = {stream, ++state().time, state().captured_streams.count(stream) > 0};
  return 0;
}

int aclrtDestroyEvent(Handle event) {
  const auto guard = lock();
  state().events.erase(event);
  return 0;
}

int aclrtStreamWaitEvent(Handle stream, Handle event) {
  const auto guard = lock();
  if (state().graph && state().events[event].in_capture) state().captured_streams.insert(stream);
  return 0;
}

int aclrtQueryEventStatus(Handle event, int* is_complete) {
  const auto guard = lock();
  const Recorded& recorded = state().events[event];
  *is_complete = recorded.time <= state().reached[recorded.stream];
  return 0;
}

int aclrtQueryEventWaitStatus(Handle, int* is_waiting) { return *is_waiting = 0; }
int aclrtStreamQuery(Handle, int* is_busy) { return *is_busy = 0; }

int aclrtSynchronizeEvent(Handle event) {
  const auto guard = lock();
  record("sync", "event");
  const Recorded& recorded = state().events[event];
  uint64_t& reached = state().reached[recorded.stream];
  reached = std::max(reached, recorded.time);
  return 0;
}

int aclrtSynchronizeStream(Handle stream) {
  const auto guard = lock();
  record("sync", "stream");
  state().reached[stream] = state().time;
  return state().captured_streams.count(stream) ? kSyncInCapture : 0;
}

int aclrtSynchronizeDevice() {
  const auto guard = lock();
  record("sync", "device");
  for (const auto& [event, recorded] : state().events) {
    state().reached[recorded.stream] = state().time;
  }
  return state().graph ? kSyncInCapture : 0;
}

int aclrtSynchronizeStreamWithTimeout(Handle stream) { return aclrtSynchronizeStream(stream); }
int aclrtSynchronizeDeviceWithTimeout() { return aclrtSynchronizeDevice(); }

int aclmdlRICaptureBegin(Handle stream) {
  const auto guard = lock();
  state().graph = new_handle(), state().captured_streams = {stream};
  phase() = Phase::kCapture;
  record("graph", "begin", std::to_string(state().graph));
  return 0;
}

int aclmdlRICaptureGetInfo(Handle stream, int* is_active, Handle* graph) {
  const auto guard = lock();
  *is_active = state().captured_streams.count(stream);
  if (graph) *graph = *is_active ? state().graph : 0;
  return 0;
}

int aclmdlRICaptureEnd(Handle, Handle* graph) {
  const auto guard = lock();
  record("graph", "end");
  *graph = state().graph;
  state().graph = 0, state().captured_streams.clear();
  for (auto& [event, recorded] : state().events) recorded.in_capture = false;
  phase() = Phase::kDirect;
  return 0;
}

int aclmdlRIGetId(Handle graph, uint32_t* id) {
  *id = uint32_t(graph);
  return 0;
}

int aclmdlRIExecuteAsync(Handle graph) {
  record("graph", "replay", std::to_string(graph));
  return 0;
}

int aclmdlRICaptureTaskGrpEnd(Handle, Handle* task) { return aclrtCreateStream(task); }

int aclmdlRICaptureTaskUpdateBegin() {
  phase() = Phase::kUpdate;
  return 0;
}

int aclmdlRICaptureTaskUpdateEnd() {
  phase() = Phase::kDirect;
  return 0;
}

}  // extern "C"
}  // namespace null_cann
