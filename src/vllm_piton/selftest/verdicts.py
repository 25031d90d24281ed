"""Runs one check, and words its result for the report."""

import faulthandler
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from textwrap import indent
from typing import Literal, NamedTuple

from vllm_piton.errors import UnsupportedError
from vllm_piton.selftest.calls import Call
from vllm_piton.selftest.compare import Outcome

NAME_WIDTH = 36
_PACKAGE = Path(__file__).parents[1]
# Every call goes through these files, so their frames say nothing.
_PASS_THROUGHS = "selftest/calls.py", "selftest/verdicts.py", "ops/operator.py"
_MAX_FRAMES = _MAX_CALLS = 4


class Verdict(NamedTuple):
    """A check's result. "none" means that the device lacks the feature."""

    result: Literal["ok", "FAILED", "none"]
    summary: str
    # Lines that say which call is wrong.
    details: Sequence[str] = ()
    # The error that was measured. None if the check did not get that far.
    error: float | None = None

    def text(self, name: str) -> str:
        """Return the report's lines for the check `name`."""
        first = f"{name:<{NAME_WIDTH}}{self.result:<8}{self.summary}".rstrip()
        return "\n".join((first, *(indent(line, "    ") for line in self.details)))


@contextmanager
def stack_on_stall(seconds: float) -> Iterator[None]:
    """Print the Python stack if the block takes this long, or if a native call ends the process."""
    stream = sys.__stderr__ or 2
    if not faulthandler.is_enabled():
        faulthandler.enable(stream)
    faulthandler.dump_traceback_later(seconds, file=stream)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _suspects(wrong: Sequence[Call], calls: Sequence[Call]) -> list[str]:
    lines = [f"wrong: {text}" for text in dict.fromkeys(map(str, wrong))][:_MAX_CALLS]
    named = {name for call in wrong for name in call.vendor_operators}
    others = (name for call in calls for name in call.vendor_operators if name not in named)
    if names := ", ".join(dict.fromkeys(others)):
        lines.append(f"{'also called' if wrong else 'called'}: {names}")
    return lines


def _raised(error: Exception, calls: Sequence[Call]) -> Verdict:
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(_PACKAGE)]
    ours = [frame for frame in ours if not frame.filename.endswith(_PASS_THROUGHS)]
    details = [f"in: {call}" for call in calls if not call.is_done]
    details += (
        f"{Path(frame.filename).relative_to(_PACKAGE)}:{frame.lineno}: {frame.line}"
        for frame in ours[-_MAX_FRAMES:]
    )
    return Verdict("FAILED", f"raised {type(error).__name__}", [*details, str(error)])


def verdict_of(check: Callable[[], Outcome | str], calls: Sequence[Call] = ()) -> Verdict:
    """Run `check`, which adds to `calls`. A check that only measures returns a text."""
    try:
        outcome = check()
    except UnsupportedError as error:
        return Verdict("none", f"{str(error).partition('. ')[0].rstrip('.')}.")
    except Exception as error:
        return _raised(error, calls)
    if isinstance(outcome, str):
        return Verdict("ok", outcome)
    summary = f"{outcome.error:.1e} / {outcome.bound:.1e}  {outcome.remark}"
    if outcome.passed:
        return Verdict("ok", summary, error=outcome.error)
    return Verdict("FAILED", summary, _suspects(outcome.wrong_calls, calls), outcome.error)
