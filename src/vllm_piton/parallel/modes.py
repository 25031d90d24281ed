"""The ways in which a step can run, each for a range of row counts."""

from typing import NamedTuple


class Mode(NamedTuple):
    most_rows: int
    # Steps are padded to a multiple of this, so that ranks can share out the rows.
    unit: int = 1
    all_to_all: bool = False
    # Whether the step's keys go round the context-parallel ranks. Only such a mode takes prompts.
    ring: bool = False

    @property
    def name(self) -> str:
        return "body" + " by all-to-all" * self.all_to_all + " for prompts" * self.ring


def modes_of(most_rows: int, tensor: int, splits_rows: bool, all_to_all: range) -> list[Mode]:
    """A step takes the first that has room for it. `all_to_all` counts the rows of one rank."""
    unit = tensor if splits_rows else 1
    offered = [Mode(2**62, unit)]
    if all_to_all:
        fewer, most = (tensor * (each - 1) for each in (all_to_all.start, all_to_all.stop))
        offered = [*[Mode(fewer, unit)] * (fewer > 0), Mode(most, tensor, True), *offered]
    return _up_to(most_rows, offered)


def with_ring(modes: list[Mode], decoding_rows: int) -> list[Mode]:
    """A step that only decodes is quicker without it: its few keys are gathered in one call."""
    return [*_up_to(decoding_rows, modes), *(mode._replace(ring=True) for mode in modes)]


def _up_to(most_rows: int, offered: list[Mode]) -> list[Mode]:
    last = next(nth for nth, mode in enumerate(offered) if mode.most_rows >= most_rows)
    return [
        *offered[:last],
        offered[last]._replace(most_rows=most_rows + -most_rows % offered[last].unit),
    ]
