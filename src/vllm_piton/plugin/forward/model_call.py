"""Calls a rank's stage of the model, with one tensor in and one out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sequence import IntermediateTensors

from vllm_piton.attention_metadata.builder import Feed
from vllm_piton.batch.inputs import Room
from vllm_piton.errors import StartupError
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.forward.parallel_plan import Partition, decoding_rows
from vllm_piton.plugin.layers.dynamic_rope import adopt_scaled_rope
from vllm_piton.plugin.layers.rope_tables import extend_tables
from vllm_piton.sampling.logprobs import PROMPT_ROWS


def most_draws(config: VllmConfig) -> int:
    if config.model_config.runner_type == "pooling":
        return 0
    return max(
        decoding_rows(config), min(PROMPT_ROWS, config.scheduler_config.max_num_batched_tokens)
    )


class Stage(Protocol):
    # The most rows that have logits at one time.
    most_draws: int
    # What it reads besides tokens and positions, in rows.
    received: Tensor | None
    feeds: Sequence[Feed]
    drafts: bool

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor: ...

    def logits(self, rows: Tensor) -> Tensor:
        """Of some rows of its result."""


class Tap(NamedTuple):
    """What a drafter wants of the target's inner layers."""

    # The names under which earlier stages, and then this one, pass their states on.
    earlier: tuple[str, ...] = ()
    own: tuple[str, ...] = ()
    # On the last stage: from those states, side by side, and the positions, to any further
    # columns of the result.
    read: Callable[[Tensor, Tensor], Tensor | None] | None = None


# From the rows' tokens, to arguments for the model that add to the plain ones or replace them.
Arguments = Callable[[Tensor], dict[str, Any]]


class ModelStage:
    """What a model passes between stages lies side by side in the rows of one tensor."""

    drafts = False

    def __init__(
        self, config: VllmConfig, model: Any, partition: Partition, room: Room, tap: Tap
    ) -> None:
        ranks, self._rows = partition.ranks, partition.spread.rows
        self._model, self._tap, self._shapes = model, tap, dict[str, torch.Size]()
        self.most_draws = most_draws(config)
        max_len, dtype = config.model_config.max_model_len, dtype_of(config)
        self.feeds: Sequence[Feed] = adopt_scaled_rope(
            model, config.model_config, max_len, dtype, room
        )
        extend_tables(model, max_len)
        self._arguments: list[Arguments] = []
        self._width: int | None = None
        self.received: Tensor | None = None
        if ranks.layout.pipeline == 1:
            return
        passed = model.make_empty_intermediate_tensors(1, dtype, "cpu").tensors
        if any(len(each) != 1 or each.dtype != dtype for each in passed.values()):
            raise StartupError(
                "Piton cannot pass this model's states between stages. Leave out "
                "--pipeline-parallel-size."
            )
        self._shapes = {name: each.shape[1:] for name, each in passed.items()}
        self._shapes |= dict.fromkeys(
            tap.earlier, torch.Size([config.model_config.get_hidden_size()])
        )
        if not ranks.is_first_stage:
            width = sum(shape.numel() for shape in self._shapes.values())
            self.received = torch.zeros(room.rows, width, dtype=dtype, device=room.device)

    def add(self, feed: Feed, arguments: Arguments | None = None) -> None:
        self.feeds = (*self.feeds, feed)
        self._arguments += filter(None, [arguments])

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        given = self._from_earlier_stage(token_ids.shape[0])
        tapped = {name: given.pop(name) for name in self._tap.earlier}
        arguments = {
            "input_ids": token_ids,
            "positions": positions,
            "intermediate_tensors": IntermediateTensors(given) if given else None,
            "inputs_embeds": None,
        }
        for more in self._arguments:
            arguments |= more(token_ids)
        result = self._model(**arguments)
        if isinstance(result, IntermediateTensors):
            passed = result.tensors | tapped
            return torch.cat([passed[n].flatten(1) for n in (*self._shapes, *self._tap.own)], dim=1)
        hidden, inner = result if isinstance(result, tuple) else (result, ())
        if self._tap.read:
            self._width = hidden.shape[1]
            further = self._tap.read(torch.cat([*tapped.values(), *inner], dim=1), positions)
            hidden = hidden if further is None else torch.cat((hidden, further), dim=1)
        return self._rows.gather_rows(hidden)

    def logits(self, rows: Tensor) -> Tensor:
        return self._model.compute_logits(rows[:, : self._width])

    def _from_earlier_stage(self, rows: int) -> dict[str, Tensor]:
        if self.received is None:
            return {}
        parts = self.received[:rows].split([each.numel() for each in self._shapes.values()], dim=1)
        # Copies, since models view and change them.
        own = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        shapes = self._shapes.items()
        return {name: x.unflatten(1, shape) for (name, shape), x in zip(shapes, own, strict=True)}
