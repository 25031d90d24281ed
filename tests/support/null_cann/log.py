"""Reads the null CANN's log of one process."""

import ctypes
import os
from pathlib import Path
from typing import NamedTuple


class Operand(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    # "nz", "strided" or "".
    layout: str


class Call(NamedTuple):
    """One call that has reached CANN."""

    # "kernel", "collective", "sync", "copy", "blocking copy", "graph", "memory" or "mark".
    kind: str
    name: str
    # "direct", or "capture" within a graph's capture, or "update" within a task update.
    phase: str
    thread: str
    details: str

    @property
    def operands(self):
        """A kernel's tensors, inputs first."""
        fields = (operand.split(":") for operand in self.details.split())
        return [
            Operand(dtype, tuple(map(int, filter(None, sizes.split("x")))), layout)
            for dtype, sizes, layout in fields
        ]


def mark(name):
    """Put a line of the kind "mark" into this process's log."""
    ctypes.CDLL(None).null_cann_record(b"mark", name.encode())


def own_file():
    return Path(os.environ["NULL_CANN_LOGS"], str(os.getpid()))


def read(file):
    return [Call(*line.split("\t")) for line in file.read_text().splitlines()]


def of_kind(calls, kind, phase=None):
    return [call for call in calls if call.kind == kind and phase in (None, call.phase)]


def split_at(calls, name):
    """Return the runs of calls that each follow a mark of this name."""
    starts = [i for i, call in enumerate(calls) if (call.kind, call.name) == ("mark", name)]
    return [calls[a + 1 : b] for a, b in zip(starts, [*starts[1:], None], strict=False)]


def graphs(calls):
    """Return the calls that each graph has captured, by the id that its replays have as details."""
    captured, current = {}, None
    for call in calls:
        if (call.kind, call.name) == ("graph", "begin"):
            current = captured[call.details] = []
        elif call.phase == "capture":
            current.append(call)
    return captured
