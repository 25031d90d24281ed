"""Emulated NPU streams, events and ACL graphs.

Work runs synchronously, so a missing wait could not corrupt results here. Instead each stream keeps
a vector clock, and an access to memory that another stream may still be using is rejected.

As on an NPU, a graph freezes host values as they were at capture.
"""

import weakref
from contextlib import contextmanager

from tests.support.ascend.state import NZ, npu_state, require


class Stream:
    def __init__(self):
        # Per stream, how many of its launches this stream knows to be complete.
        self.clock = {self: 0}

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
        require(not device.capturing, "the host waits for the NPU during a capture")
        _advance(device.finished, self.clock)


def _advance(clock, other):
    clock.update({stream: max(tick, clock.get(stream, 0)) for stream, tick in other.items()})


class ExternalEvent:
    def __init__(self):
        self._recorded = False

    def record(self, stream=None):
        self._recorded = True

    def wait(self, stream=None):
        device.capturing.steps.append(
            lambda: require(self._recorded, "a replay waits for ever: its event is not recorded")
        )

    def reset(self, stream=None):
        device.capturing.steps.append(lambda: setattr(self, "_recorded", False))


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

    def replay(self):
        npu_state.replays += 1
        # Other graphs in the pool, or this graph's own temporaries, may have used this memory.
        for allocation in self.allocations:
            allocation.spoil()
        for step in self.steps:
            step()


class Device:
    """The current stream, and the capture or task update in progress."""

    def __init__(self):
        self.stream = self.main = Stream()
        self.finished, self.busy = {}, set()
        self.capturing = self.updating = self.fault = None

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
        stream.clock[stream] += 1
        self.busy.add(stream)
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
        if allocation.stream is self.main and not self.main.knows(allocation.read):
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
    return captured.steps, captured.group_start


def graph_task_update_begin(stream, handle):
    require(not device.capturing and stream is device.stream, "an update needs its own stream")
    require(stream is not device.main, "an update on the stream of the replay would wait for it")
    device.updating = handle


def graph_task_update_end(stream):
    device.updating = None


def update_task(launch):
    """Replace the captured task that is being updated with `launch`."""
    steps, index = device.updating
    alike = (steps[index].name, steps[index].shapes) == (launch.name, launch.shapes)
    require(alike, "an update changes the operator or the shapes of its task")
    steps[index] = launch
