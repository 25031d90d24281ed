"""The recorded forms. An older release's file has only those that differ from the newest's."""

import inspect
import re
from contextlib import suppress
from pathlib import Path

from tests.contract import source
from tests.contract.forms import ABSENT, VALUE, form_of, lookup, members_of
from vllm_piton.plugin.compat.versions import _RELEASE_MARKERS, NEWER

FOLDER = Path(__file__).parent
# The plugin is handed instances of these or stands in for them, and never names their classes.
_UNNAMED = (FOLDER / "unnamed.txt").read_text().split()


def _file(release):
    return FOLDER / f"{release}.txt"


def _read(release):
    """A line has a path and its form. The plain values within it follow a semicolon."""
    forms = {}
    for line in _file(release).read_text().splitlines():
        own, _, values = line.partition(";")
        path, *form = own.split()
        forms |= {path: form} | {f"{path}.{name}": VALUE for name in values.split()}
    return forms


def recorded(release):
    return _read(NEWER) | _read(release)


def _class_at(path):
    with suppress(AttributeError):
        thing = lookup(path)
        return thing if inspect.isclass(thing) and thing.__module__.startswith("vllm.") else None
    return None


def _held_by(kind, name):
    """The paths of the classes that a member is declared with."""
    for own in kind.__mro__:
        declared = str(vars(own).get("__annotations__", {}).get(name, ""))
        yield from re.findall(r"vllm\.[\w.]+", declared)


def relied_on():
    """What the plugin imports, and of each class within its reach the members that it names."""
    paths, seen = source.paths() | {*_UNNAMED, *(".".join(x[1:]) for x in _RELEASE_MARKERS)}, set()
    waiting = sorted(paths)
    for path in waiting:
        if (kind := _class_at(path)) and kind not in seen:
            seen.add(kind)
            for name in sorted(members_of(kind) & source.words()):
                paths |= {path, f"{path}.{name}"}
                waiting += _held_by(kind, name)
    return paths


def write(release):
    base, lines = {} if release == NEWER else _read(NEWER), {}
    for path in sorted(relied_on() | base.keys()):
        if (form := form_of(path)) == base.get(path, ABSENT):
            continue
        owner, _, name = path.rpartition(".")
        if form == VALUE and owner in lines:
            lines[owner] += f"{';' * (';' not in lines[owner])} {name}"
        else:
            lines[path] = " ".join([path, *form])
    _file(release).write_text("".join(f"{line}\n" for line in lines.values()))


def changes(record):
    """A line for each name that the installed vLLM has in another form."""
    lines = []
    for path, old in record.items():
        if old != ABSENT and (new := form_of(path)) != old:
            gone, come = ([x for x in a if x not in b] for a, b in ((old, new), (new, old)))
            words = [*(f"-{x}" for x in gone), *(f"+{x}" for x in come)] or ["another order"]
            lines.append(f"{path}: {'gone' if new == ABSENT else ' '.join(words)}")
    return lines
