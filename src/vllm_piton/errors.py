"""The exceptions that Piton raises for a user to read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class StartupError(Exception):
    """The engine cannot start. The message names the cause and the way out."""


class UnsupportedError(StartupError):
    """The hardware has no operator for what the model or the configuration needs."""


class Obstacles(StartupError):
    """Several reasons why the engine cannot start. `config` is what was checked, if it is known."""

    def __init__(self, reasons: Sequence[str], config: object = None) -> None:
        super().__init__("\n".join(reasons))
        self.reasons, self.config = list(reasons), config

    def __reduce__(self) -> tuple[type[StartupError], tuple[str]]:
        return StartupError, (str(self),)


@contextmanager
def collecting(reasons: list[str]) -> Iterator[None]:
    """Append what a `StartupError` in the body says to `reasons`, in place of raising it."""
    try:
        yield
    except StartupError as error:
        found = error.reasons if isinstance(error, Obstacles) else [str(error)]
        reasons += (reason for reason in found if reason not in reasons)


class TransferError(Exception):
    """A request's KV cache cannot be transferred between servers, or to or from a KV store.

    The message is a lower-case clause that says why, for use inside a longer sentence.
    """
