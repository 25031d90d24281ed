"""Emulated NPU streams, events and ACL graphs.

Work runs synchronously, so a missing wait could not corrupt results here. Instead each stream keeps
a vector clock, and an access to memory that another stream may still be using is rejected.

As on an NPU, a graph freezes host values as they were at capture, and a replay stops at an event
until that is recorded. The host learns that work has finished only by waiting for it.
"""

import threading
import weakref
from contextlib import contextmanager

from tests.support.ascend.state import NZ, npu_state, require


class Stream:
    def __init__(self):
        # Per stream, how many of its launches this stream knows to be complete.
        self.clock = {self: 0}
        # The replay that waits on this stream for an event.
        self.stalled = None

    def tick(self):
        """Count one launch, and return its moment."""
        require(not self.stalled, "work waits behind a replay whose event is not recorded")
        self.clock[self] += 1
        device.busy.add(self)
        return self, self.clock[self]

    def wait_event(self, event):
        _advance(self.clock, event.clock)

    def knows(self, moment):
        """Whether the launch `moment`, a (stream, tick) pair or None, is known to be complete."""
        stream, tick = moment or (self, 0)
        return max(self.clock.get(stream, 0), device.finished.get(stream, 0)) >= tick

    def wait_stream(self, stream):
        _advance(self.clock, stream.clock)
        if graph := device.capturing:
            require(stream in graph.streams, "a capture waits for a stream outside it")
            graph.streams.add(self)

    def synchronize(self):
        require(not self.stalled, "the host waits for a replay whose event is not recorded")
        device.wait_for(self.clock)


def _advance(clock, other):
    clock.update({stream: max(tick, clock.get(stream, 0)) for stream, tick in other.items()})


class Event:
    def __init__(self):
        self.clock = {}

    def record(self, stream=None):
        stream = stream or device.stream
        require(not stream.stalled, "an event waits behind a replay whose event is not recorded")
        self.clock = dict(stream.clock)

    def wait(self, stream=None):
        (stream or device.stream).wait_event(self)

    def query(self):
        return all(map(device.has_finished, self.clock.items()))

    def synchronize(self):
        device.wait_for(self.clock)


class ExternalEvent:
    def __init__(self):
        self.is_recorded, self.waiting = False, None

    def record(self, stream=None):
        self.is_recorded, waiting, self.waiting = True, self.waiting, None
        if waiting:
            waiting.resume()

    def wait(self, stream=None):
        device.capturing.steps.append(self)

    def reset(self, stream=None):
        device.capturing.steps.append(lambda: setattr(self, "is_recorded", False))


def count(name, reads):
    npu_state.calls[name] += 1
    npu_state.tiled[name] += any(read.format == NZ for read in reads)


class Launch:
    """A captured operator launch, which a replay calls again."""

    def __init__(self, name, run, allocations, shapes):
        self.name, self._run, self._allocations, self.shapes = name, run, allocations, shapes

    def __call__(self):
        lost = any(a.freed and not a.in_pool for a in self._allocations)
        require(not lost, f"a replay of {self.name} uses memory that has been freed")
        count(self.name, self._allocations)
        self._run()


alive = weakref.WeakSet()


class NPUGraph:
    def __init__(self):
        self.steps, self.allocations, self.streams, self.pool = [], [], set(), None
        # The moments of the last two replays, and how far the last has come.
        self._earlier = self._moment = None
        self._next_step = 0

    def last_reader_of(self, index):
        """Return the moment of the last replay that has reached this step, or None."""
        return self._moment if index < self._next_step else self._earlier

    def replay(self):
        npu_state.replays += 1
        self._earlier, self._moment, self._next_step = self._moment, device.stream.tick(), 0
        # Other graphs in the pool, or this graph's own temporaries, may have used this memory.
        for allocation in self.allocations:
            allocation.spoil()
        self.resume()

    def resume(self):
        """Run the replay to its end, or to an event that is not recorded."""
        stream, _ = self._moment
        stream.stalled = None
        for step in self.steps[self._next_step :]:
            if not isinstance(step, ExternalEvent):
                step()
            elif not step.is_recorded:
                stream.stalled = step.waiting = self
                return
            self._next_step += 1


class Device:
    """The current stream, and the capture or task update in progress."""

    def __init__(self):
        self.stream = self.main = Stream()
        self.finished, self.busy = {}, set()
        self.capturing = self.updating = self.fault = None
        # Each asynchronous copy's moment, and what to do once the host knows that it has run.
        self.copies, self._lock = [], threading.Lock()

    def has_finished(self, moment):
        """Whether the host has waited for the launch `moment`, a (stream, tick) pair or None."""
        return not moment or self.finished.get(moment[0], 0) >= moment[1]

    def wait_for(self, clock):
        """Have the host wait for the launches in `clock`. Any thread may do so."""
        require(not self.capturing, "the host waits for the NPU during a capture")
        with self._lock:
            npu_state.syncs += 1
            _advance(self.finished, clock)
            for copy in [copy for copy in list(self.copies) if self.has_finished(copy[0])]:
                self.copies.remove(copy)
                copy[1]()

    def admit(self, name, reads, writes):
        """Put a launch on the current stream, and reject races on the allocations that it uses."""
        fault, self.fault, stream = self.fault, None, self.stream
        require(not fault, fault)
        require(not self.capturing or stream in self.capturing.streams, "work leaves the capture")
        moments = [
            *(allocation.written for allocation in (*reads, *writes)),
            *(allocation.read for allocation in writes),
        ]
        require(all(map(stream.knows, moments)), f"{name} races with another stream")
        stream.tick()
        for allocation in reads:
            # A read on a side stream stays on record until the main one has waited for it.
            if stream is not self.main or stream.knows(allocation.read):
                allocation.read = stream, stream.clock[stream]
        for allocation in writes:
            allocation.written = stream, stream.clock[stream]
        if not self.capturing:
            count(name, reads)
        npu_state.aside[name] += stream is not self.main

    def check_freed(self, allocation):
        if (
            allocation.stream is self.main
            and not allocation.outlives_streams
            and not self.main.knows(allocation.read)
        ):
            self.fault = "memory was freed while a side stream was reading it"

    def synchronize(self):
        while self.busy:
            self.busy.pop().synchronize()


device = Device()


@contextmanager
def stream(stream):
    earlier, device.stream = device.stream, stream
    try:
        yield
    finally:
        device.stream = earlier


@contextmanager
def graph(npu_graph, pool=None):
    """Capture into `npu_graph`, like `torch.npu.graph`."""
    if len(alive) >= npu_state.max_graphs:
        # Like the real one, it has already switched streams, and does not switch back.
        device.stream = Stream()
        raise RuntimeError("error code is 207008: the stream resources are insufficient")
    alive.add(npu_graph)
    device.synchronize()
    capture_stream, default = Stream(), device.main
    npu_graph.pool, npu_graph.streams = pool, {capture_stream}
    device.capturing, device.main = npu_graph, capture_stream
    try:
        with stream(capture_stream):
            yield
        joined = all(
            capture_stream.knows((joining, joining.clock[joining])) for joining in npu_graph.streams
        )
        require(joined, "a capture ends before its side streams have joined it")
    finally:
        device.capturing, device.main = None, default
        device.synchronize()


def graph_task_group_begin(stream):
    require(not npu_state.is_310p, "a 310P has no task groups")
    require(device.capturing and stream is device.stream, "a task group needs the capture's stream")
    device.capturing.group_start = len(device.capturing.steps)


def graph_task_group_end(stream):
    captured = device.capturing
    require(len(captured.steps) == captured.group_start + 1, "a task group holds one operator")
    return captured, captured.group_start


def graph_task_update_begin(stream, handle):
    require(not device.capturing and stream is device.stream, "an update needs its own stream")
    require(stream is not device.main, "an update on the stream of the replay would wait for it")
    device.updating = handle


def graph_task_update_end(stream):
    device.updating = None


def update_task(launch):
    """Replace the captured task that is being updated with `launch`."""
    captured, index = device.updating
    steps, is_read = captured.steps, not device.has_finished(captured.last_reader_of(index))
    require(not is_read, "a task is updated while its graph may still read it")
    alike = (steps[index].name, steps[index].shapes) == (launch.name, launch.shapes)
    require(alike, "an update changes the operator or the shapes of its task")
    steps[index] = launch
