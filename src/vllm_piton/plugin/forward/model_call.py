"""Calls a rank's stage of the model, with one tensor in and one out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sequence import IntermediateTensors

from vllm_piton.attention_metadata.builder import MetadataBuilder
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.errors import StartupError
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.forward.parallel_setup import ParallelSetup, max_num_decode_tokens
from vllm_piton.plugin.layers.dynamic_rope import install_dynamic_rope
from vllm_piton.plugin.layers.rope_tables import extend_rope_tables
from vllm_piton.sampling.logprobs import PROMPT_LOGPROBS_CHUNK


def max_num_logits(config: VllmConfig) -> int:
    if config.model_config.runner_type == "pooling":
        return 0
    return max(
        max_num_decode_tokens(config),
        min(PROMPT_LOGPROBS_CHUNK, config.scheduler_config.max_num_batched_tokens),
    )


class ModelCall(Protocol):
    # The most rows that have logits at one time.
    max_num_logits: int
    # What it reads besides tokens and positions, in rows.
    input_hidden_states: Tensor | None
    metadata_builders: Sequence[MetadataBuilder]
    is_drafter: bool

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor: ...

    def compute_logits(self, rows: Tensor) -> Tensor:
        """Of some rows of its result."""


class AuxHiddenStates(NamedTuple):
    """What a drafter wants of the target's inner layers."""

    # The names under which earlier stages, and then this one, pass their states on.
    received_names: tuple[str, ...] = ()
    local_names: tuple[str, ...] = ()
    # On the last stage: from those states, side by side, and the positions, to any further
    # columns of the result.
    consume: Callable[[Tensor, Tensor], Tensor | None] | None = None


# From the rows' tokens, to arguments for the model that add to the plain ones or replace them.
ExtraKwargs = Callable[[Tensor], dict[str, Any]]


class TargetCall:
    """What a model passes between stages lies side by side in the rows of one tensor."""

    is_drafter = False

    def __init__(
        self,
        config: VllmConfig,
        model: Any,
        partition: ParallelSetup,
        room: BufferLimits,
        tap: AuxHiddenStates,
    ) -> None:
        ranks, self._rows = partition.ranks, partition.context_parallel.pcp_group
        self._model, self._tap, self._shapes = model, tap, dict[str, torch.Size]()
        self.max_num_logits = max_num_logits(config)
        max_len, dtype = config.model_config.max_model_len, dtype_of(config)
        self.metadata_builders: Sequence[MetadataBuilder] = install_dynamic_rope(
            model, config.model_config, max_len, dtype, room
        )
        extend_rope_tables(model, max_len)
        self._arguments: list[ExtraKwargs] = []
        self._width: int | None = None
        self.input_hidden_states: Tensor | None = None
        if ranks.layout.pp_size == 1:
            return
        passed = model.make_empty_intermediate_tensors(1, dtype, "cpu").tensors
        if any(len(each) != 1 or each.dtype != dtype for each in passed.values()):
            raise StartupError(
                "Piton cannot pass this model's states between stages. Leave out "
                "--pipeline-parallel-size."
            )
        self._shapes = {name: each.shape[1:] for name, each in passed.items()}
        self._shapes |= dict.fromkeys(
            tap.received_names, torch.Size([config.model_config.get_hidden_size()])
        )
        if not ranks.is_first_stage:
            width = sum(shape.numel() for shape in self._shapes.values())
            self.input_hidden_states = torch.zeros(
                room.max_num_tokens, width, dtype=dtype, device=room.device
            )

    def add_input(self, feed: MetadataBuilder, arguments: ExtraKwargs | None = None) -> None:
        self.metadata_builders = (*self.metadata_builders, feed)
        self._arguments += filter(None, [arguments])

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        given = self._from_earlier_stage(token_ids.shape[0])
        tapped = {name: given.pop(name) for name in self._tap.received_names}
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
            return torch.cat(
                [passed[n].flatten(1) for n in (*self._shapes, *self._tap.local_names)], dim=1
            )
        hidden, inner = result if isinstance(result, tuple) else (result, ())
        if self._tap.consume:
            self._width = hidden.shape[1]
            further = self._tap.consume(torch.cat([*tapped.values(), *inner], dim=1), positions)
            hidden = hidden if further is None else torch.cat((hidden, further), dim=1)
        return self._rows.all_gather_tokens(hidden)

    def compute_logits(self, rows: Tensor) -> Tensor:
        return self._model.compute_logits(rows[:, : self._width])

    def _from_earlier_stage(self, rows: int) -> dict[str, Tensor]:
        if self.input_hidden_states is None:
            return {}
        parts = self.input_hidden_states[:rows].split(
            [each.numel() for each in self._shapes.values()], dim=1
        )
        # Copies, since models view and change them.
        own = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        shapes = self._shapes.items()
        return {name: x.unflatten(1, shape) for (name, shape), x in zip(shapes, own, strict=True)}
