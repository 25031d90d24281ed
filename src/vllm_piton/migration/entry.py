"""One line of a migration table: a name of another back end, and what it does in Piton."""

from enum import Enum
from typing import NamedTuple

# The `keys` of an object whose keys are not checked.
ANY_KEYS = ("*",)


class Outcome(Enum):
    """The three cases of a launch line's setting, with their headings in the docs."""

    SAME = "Same effect"
    NO_EFFECT = "No effect"
    # Only a value other than false, 0 or empty is refused.
    REFUSED = "Refused"


class Entry(NamedTuple):
    """A setting, environment variable or connector of another back end."""

    # A nested key has dots. The name of an object stands for the keys that have no entry.
    name: str
    outcome: Outcome
    # A clause, as in "<name> has no effect: <text>."
    text: str
    # The key of Piton's `--additional-config` that gets the value. For a connector, its transport.
    target: str | None = None
    # The type that the value is converted to. vllm-ascend takes "True" or 1 for true.
    kind: type | None = None
    # The keys of an object that all share this entry.
    keys: tuple[str, ...] = ()

    @property
    def note(self) -> str:
        """The log line for an entry without an effect."""
        return f"{self.name} has no effect: {self.text}."

    @property
    def refusal(self) -> str:
        """The error for a refused entry."""
        return f"Piton does not support {self.name}: {self.text}. Leave it out."


def same(name: str, text: str, target: str | None = None, kind: type | None = None) -> Entry:
    """Return an entry that keeps its effect. With a `kind`, `target` defaults to `name`."""
    return Entry(name, Outcome.SAME, text, target or (name if kind else None), kind)


def no_effect(name: str, text: str, keys: str = "") -> Entry:
    """Return an entry that is accepted with a note. `keys` are separated by spaces."""
    return Entry(name, Outcome.NO_EFFECT, text, keys=tuple(keys.split()))


def refused(name: str, text: str) -> Entry:
    """Return an entry that Piton cannot ignore without changing what the user gets."""
    return Entry(name, Outcome.REFUSED, text)
