"""Spoils valid inputs, and caps what a parser may spend on one."""

import resource
import signal
from contextlib import contextmanager, suppress
from copy import deepcopy

import psutil
from hypothesis import settings
from hypothesis import strategies as st

BYTES, SECONDS = 256 << 20, 2
# An example is cheap here.
many = settings(max_examples=8 * settings().max_examples)


class OutOfTimeError(BaseException):
    pass


def _interrupt(*_):
    raise OutOfTimeError


@contextmanager
def capped(*refusals):
    """Any other exception than these is a fault. The time is the processor's, not the clock's."""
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


_EDGES = -1, 0, 1, 7, 32, 2**31 - 1, 2**31, 10**9, 2**63, 10**30, -(2**63)
_PATTERNS = "(", "(.|.)*!", "(.*)*!", "((a{999}){999}){999}", "(" * 5000, "\\N{", "(?i", "[z-a]"
values = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from(_EDGES)
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from([kind + each for kind in ("re:", "+:") for each in _PATTERNS]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=2)
    ),
    max_leaves=4,
)


def _places(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from _places(tree[key])


@st.composite
def spoiled(draw, tree, others=values):
    """A copy of nested lists and dictionaries, with a few parts replaced, renamed or gone."""
    tree = deepcopy(tree)
    for _ in range(draw(st.integers(1, 3))):
        if not (places := list(_places(tree))):
            break
        holder, key = places[draw(st.integers(0, len(places) - 1))]
        old = holder[key]
        if type(old) is int and draw(st.booleans()):
            holder[key] = draw(st.sampled_from(_EDGES))
        elif draw(st.integers(0, 3)):
            holder[key] = draw(others)
        else:
            del holder[key]
            if isinstance(holder, dict) and isinstance(name := draw(others), str):
                holder[name] = old
    return tree


@st.composite
def spoiled_bytes(draw, data):
    for _ in range(draw(st.integers(1, 3))):
        at, gone = draw(st.integers(0, len(data))), draw(st.integers(0, 4))
        data = data[:at] + draw(st.binary(max_size=6)) + data[at + gone :]
    return data
