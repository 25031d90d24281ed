"""Reads and writes the recorded signatures of each tested vLLM release.

The older release's file has only the signatures that differ from the newer's.
"""

import inspect
import re
from contextlib import suppress
from pathlib import Path

from tests.contract import source
from tests.contract.signatures import ABSENT, VALUE, lookup, members_of, signature_of
from vllm_piton.plugin.compat.versions import _RELEASE_MARKERS, NEWER

FOLDER = Path(__file__).parent
# Classes that the plugin never imports, but receives instances of or stands in for.
_UNNAMED = (FOLDER / "unnamed.txt").read_text().split()


def _file(release):
    return FOLDER / f"{release}.txt"


def _read(release):
    """A line has a path and its signature. The path's plain attributes follow a semicolon."""
    signatures = {}
    for line in _file(release).read_text().splitlines():
        head, _, values = line.partition(";")
        path, *signature = head.split()
        signatures |= {path: signature} | {f"{path}.{name}": VALUE for name in values.split()}
    return signatures


def recorded(release):
    """Return the recorded signature of each dotted path in `release`."""
    return _read(NEWER) | _read(release)


def _class_at(path):
    with suppress(AttributeError):
        obj = lookup(path)
        return obj if inspect.isclass(obj) and obj.__module__.startswith("vllm.") else None
    return None


def _annotated_classes(cls, name):
    """Yield the paths of the vLLM classes in the annotation of a member."""
    for base in cls.__mro__:
        declared = str(vars(base).get("__annotations__", {}).get(name, ""))
        yield from re.findall(r"vllm\.[\w.]+", declared)


def relied_on():
    """Return the paths that the plugin imports, and the members of their classes that it names."""
    paths, seen = source.paths() | {*_UNNAMED, *(".".join(x[1:]) for x in _RELEASE_MARKERS)}, set()
    pending = sorted(paths)
    for path in pending:
        if (cls := _class_at(path)) and cls not in seen:
            seen.add(cls)
            for name in sorted(members_of(cls) & source.words()):
                paths |= {path, f"{path}.{name}"}
                pending += _annotated_classes(cls, name)
    return paths


def write(release):
    """Record the installed vLLM's signatures as those of `release`."""
    base, lines = {} if release == NEWER else _read(NEWER), {}
    for path in sorted(relied_on() | base.keys()):
        if (signature := signature_of(path)) == base.get(path, ABSENT):
            continue
        owner, _, name = path.rpartition(".")
        if signature == VALUE and owner in lines:
            lines[owner] += f"{';' * (';' not in lines[owner])} {name}"
        else:
            lines[path] = " ".join([path, *signature])
    _file(release).write_text("".join(f"{line}\n" for line in lines.values()))


def changes(record):
    """Return a line for each path whose signature in the installed vLLM differs from `record`."""
    lines = []
    for path, old in record.items():
        if old != ABSENT and (new := signature_of(path)) != old:
            gone, added = ([x for x in a if x not in b] for a, b in ((old, new), (new, old)))
            words = [*(f"-{x}" for x in gone), *(f"+{x}" for x in added)] or ["another order"]
            lines.append(f"{path}: {'gone' if new == ABSENT else ' '.join(words)}")
    return lines
