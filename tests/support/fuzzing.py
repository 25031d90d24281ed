"""Hypothesis strategies that corrupt valid inputs, and resource limits for fuzzing parsers."""

import resource
import signal
from contextlib import contextmanager, suppress
from copy import deepcopy

import psutil
from hypothesis import settings
from hypothesis import strategies as st

BYTES, SECONDS = 256 << 20, 2
# Examples are cheap for parsers, so run more of them.
many = settings(max_examples=8 * settings().max_examples)


class OutOfTimeError(BaseException):
    """Raised in code that exceeds the CPU time limit of `capped`."""

    pass


def _interrupt(*_):
    raise OutOfTimeError


@contextmanager
def capped(*refusals):
    """Limit the body's memory and CPU time, and suppress the expected exceptions `refusals`."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGVTALRM, _interrupt)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        with suppress(*refusals):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


_EDGE_INTEGERS = -1, 0, 1, 7, 32, 2**31 - 1, 2**31, 10**9, 2**63, 10**30, -(2**63)
_PATTERNS = "(", "(.|.)*!", "(.*)*!", "((a{999}){999}){999}", "(" * 5000, "\\N{", "(?i", "[z-a]"
values = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from(_EDGE_INTEGERS)
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from([kind + pattern for kind in ("re:", "+:") for pattern in _PATTERNS]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=2)
    ),
    max_leaves=4,
)


def _positions(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from _positions(tree[key])


@st.composite
def spoiled(draw, tree, others=values):
    """Draw a copy of nested lists and dicts with a few items replaced, renamed or deleted."""
    tree = deepcopy(tree)
    for _ in range(draw(st.integers(1, 3))):
        if not (positions := list(_positions(tree))):
            break
        container, key = positions[draw(st.integers(0, len(positions) - 1))]
        old = container[key]
        if type(old) is int and draw(st.booleans()):
            container[key] = draw(st.sampled_from(_EDGE_INTEGERS))
        elif draw(st.integers(0, 3)):
            container[key] = draw(others)
        else:
            del container[key]
            if isinstance(container, dict) and isinstance(name := draw(others), str):
                container[name] = old
    return tree


@st.composite
def spoiled_bytes(draw, data):
    """Draw a copy of `data` with a few short runs of bytes inserted, replaced or deleted."""
    for _ in range(draw(st.integers(1, 3))):
        offset, num_deleted = draw(st.integers(0, len(data))), draw(st.integers(0, 4))
        data = data[:offset] + draw(st.binary(max_size=6)) + data[offset + num_deleted :]
    return data
