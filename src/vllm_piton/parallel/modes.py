"""The ways in which a step can run, each for a range of row counts."""

from typing import NamedTuple


class StepMode(NamedTuple):
    max_num_tokens: int
    # Steps are padded to a multiple of this, so that ranks can share out the rows.
    token_multiple: int = 1
    all_to_all: bool = False
    # Whether the step's keys go round the context-parallel ranks. Only such a mode takes prompts.
    ring: bool = False

    @property
    def name(self) -> str:
        return "body" + " by all-to-all" * self.all_to_all + " for prompts" * self.ring


def step_modes(most_rows: int, tensor: int, splits_rows: bool, all_to_all: range) -> list[StepMode]:
    """A step takes the first that has room for it. `all_to_all` counts the rows of one rank."""
    unit = tensor if splits_rows else 1
    offered = [StepMode(2**62, unit)]
    if all_to_all:
        fewer, most = (tensor * (each - 1) for each in (all_to_all.start, all_to_all.stop))
        offered = [*[StepMode(fewer, unit)] * (fewer > 0), StepMode(most, tensor, True), *offered]
    return _up_to(most_rows, offered)


def with_ring_modes(modes: list[StepMode], decoding_rows: int) -> list[StepMode]:
    """A step that only decodes is quicker without it: its few keys are gathered in one call."""
    return [*_up_to(decoding_rows, modes), *(mode._replace(ring=True) for mode in modes)]


def _up_to(most_rows: int, offered: list[StepMode]) -> list[StepMode]:
    last = next(nth for nth, mode in enumerate(offered) if mode.max_num_tokens >= most_rows)
    return [
        *offered[:last],
        offered[last]._replace(
            max_num_tokens=most_rows + -most_rows % offered[last].token_multiple
        ),
    ]
