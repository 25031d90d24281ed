"""Step modes: which MoE exchange and which PCP attention a step uses, by its token count."""

from typing import NamedTuple


class StepMode(NamedTuple):
    """One variant of the model's forward pass, for steps of up to `max_num_tokens` tokens."""

    max_num_tokens: int
    # Steps are padded to a multiple of this, so that TP ranks can shard the tokens evenly.
    token_multiple: int = 1
    # Whether MoE layers exchange tokens by all-to-all instead of all-gather.
    all_to_all: bool = False
    # Whether PCP uses ring attention. Where ring modes exist, only they take prefills.
    ring: bool = False

    @property
    def name(self) -> str:
        """The name of this mode's graph, as logs and `piton explain` show it."""
        return "backbone" + " by all-to-all" * self.all_to_all + " for prompts" * self.ring


def step_modes(
    max_num_tokens: int, tp_size: int, shards_tokens: bool, all_to_all: range
) -> list[StepMode]:
    """Return the modes by increasing size. A step uses the first one that fits it.

    `shards_tokens` says whether TP ranks shard a step's tokens, as in SP. `all_to_all` is the range
    of per-rank token counts for which the device prefers all-to-all.
    """
    token_multiple = tp_size if shards_tokens else 1
    candidates = [StepMode(2**62, token_multiple)]
    if all_to_all:
        max_below, max_all_to_all = (
            tp_size * (bound - 1) for bound in (all_to_all.start, all_to_all.stop)
        )
        candidates = [
            *[StepMode(max_below, token_multiple)] * (max_below > 0),
            StepMode(max_all_to_all, tp_size, True),
            *candidates,
        ]
    return _up_to(max_num_tokens, candidates)


def with_ring_modes(modes: list[StepMode], max_decode_tokens: int) -> list[StepMode]:
    """Return `modes` limited to decode-sized steps, followed by their ring attention variants.

    A decode-only step is faster without the ring, because one all-gather carries its few keys.
    """
    return [*_up_to(max_decode_tokens, modes), *(mode._replace(ring=True) for mode in modes)]


def _up_to(max_num_tokens: int, candidates: list[StepMode]) -> list[StepMode]:
    """Drop the modes beyond `max_num_tokens`, and cap the last one at that count, padded."""
    last = next(
        index for index, mode in enumerate(candidates) if mode.max_num_tokens >= max_num_tokens
    )
    return [
        *candidates[:last],
        candidates[last]._replace(
            max_num_tokens=max_num_tokens + -max_num_tokens % candidates[last].token_multiple
        ),
    ]
