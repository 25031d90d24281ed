"""Streams, events and graphs.

Work runs at once, so a missing wait could not go wrong here. Instead each stream keeps a vector
clock, and touching memory that another stream may still be using is refused.

A graph keeps its launches with the host's values as they were at capture, as the real one does.
"""

import weakref
from contextlib import contextmanager

from tests.support.ascend.state import NZ, npu_state, require


class Stream:
    def __init__(self):
        # For each stream, how many of its launches are known to be over.
        self.clock = {self: 0}

    def knows(self, moment):
        stream, tick = moment or (self, 0)
        return max(self.clock.get(stream, 0), device.finished.get(stream, 0)) >= tick

    def wait_stream(self, stream):
        _advance(self.clock, stream.clock)
        if graph := device.capturing:
            require(stream in graph.streams, "a capture waits for a stream outside it")
            graph.streams.add(self)

    def synchronize(self):
        require(not device.capturing, "the host waits for the card during a capture")
        _advance(device.finished, self.clock)


def _advance(clock, other):
    clock.update({each: max(tick, clock.get(each, 0)) for each, tick in other.items()})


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
    npu_state.tiled[name] += any(each.format == NZ for each in reads)


class Launch:
    def __init__(self, name, run, allocations, shapes):
        self.name, self._run, self._allocations, self.shapes = name, run, allocations, shapes

    def __call__(self):
        lost = any(each.freed and not each.in_pool for each in self._allocations)
        require(not lost, f"a replay of {self.name} uses memory that has been freed")
        count(self.name, self._allocations)
        self._run()


alive = weakref.WeakSet()


class NPUGraph:
    def __init__(self):
        self.steps, self.allocations, self.streams, self.pool = [], [], set(), None

    def replay(self):
        npu_state.replays += 1
        # Other graphs of the pool, and this one's own temporaries, may have lain there.
        for allocation in self.allocations:
            allocation.spoil()
        for step in self.steps:
            step()


class Device:
    def __init__(self):
        self.stream = self.main = Stream()
        self.finished, self.busy = {}, set()
        self.capturing = self.updating = self.fault = None

    def admit(self, name, reads, writes):
        """Puts a launch on the current stream. The arguments are allocations."""
        fault, self.fault, stream = self.fault, None, self.stream
        require(not fault, fault)
        require(not self.capturing or stream in self.capturing.streams, "work leaves the capture")
        moments = [*(each.written for each in (*reads, *writes)), *(each.read for each in writes)]
        require(all(map(stream.knows, moments)), f"{name} races with another stream")
        stream.clock[stream] += 1
        self.busy.add(stream)
        for each in reads:
            # A read on a side stream stays on record until the main one has waited for it.
            if stream is not self.main or stream.knows(each.read):
                each.read = stream, stream.clock[stream]
        for each in writes:
            each.written = stream, stream.clock[stream]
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
    if len(alive) >= npu_state.max_graphs:
        # As the real one, it has switched streams by now, and does not switch back.
        device.stream = Stream()
        raise RuntimeError("error code is 207008: the stream resources are insufficient")
    alive.add(npu_graph)
    device.synchronize()
    own, default = Stream(), device.main
    npu_graph.pool, npu_graph.streams = pool, {own}
    device.capturing, device.main = npu_graph, own
    try:
        with stream(own):
            yield
        joined = all(own.knows((each, each.clock[each])) for each in npu_graph.streams)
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


def renew(launch):
    steps, index = device.updating
    alike = (steps[index].name, steps[index].shapes) == (launch.name, launch.shapes)
    require(alike, "an update changes the operator or the shapes of its task")
    steps[index] = launch
