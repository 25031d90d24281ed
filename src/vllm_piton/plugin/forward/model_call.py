"""Adapts vLLM's model code to one call from token ids and positions to one tensor.

That is the form which graph capture and pipeline parallelism (PP) need.
"""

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
from vllm_piton.plugin.forward.lm_head import LogitInput
from vllm_piton.plugin.forward.parallel_setup import ParallelSetup, max_num_decode_tokens
from vllm_piton.plugin.forward.routed_experts import RoutedExpertsRecorder
from vllm_piton.plugin.layers.dynamic_rope import install_dynamic_rope
from vllm_piton.plugin.layers.rope_tables import extend_rope_tables
from vllm_piton.sampling.logprobs import PROMPT_LOGPROBS_CHUNK


def is_pooling(config: VllmConfig) -> bool:
    """Return whether the engine serves a pooling model, which has no logits and samples nothing."""
    return config.model_config.runner_type == "pooling"


def max_num_logits(config: VllmConfig) -> int:
    """Return the most tokens that need logits at once: a decode step's, or a prompt chunk's."""
    return max(
        max_num_decode_tokens(config),
        min(PROMPT_LOGPROBS_CHUNK, config.scheduler_config.max_num_batched_tokens),
    )


class ModelCall(Protocol):
    """One rank's layers of a model, as `Forward` calls them: a `TargetCall` or a `DraftCall`."""

    # The most tokens that `compute_logits` gets at once.
    max_num_logits: int
    # [max_num_tokens, width]: the buffer for hidden states from the previous PP stage, or from the
    # target model for a drafter. None if the model starts from tokens alone.
    input_hidden_states: Tensor | None
    # They fill the model's further input buffers before each call.
    metadata_builders: Sequence[MetadataBuilder]
    logit_input: LogitInput | None
    is_drafter: bool

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Return the output [num_tokens, width] for `token_ids` and `positions` [num_tokens]."""

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [n, vocab_size] for `hidden_states`, n tokens of a call's output."""


class AuxHiddenStates(NamedTuple):
    """The auxiliary hidden states that a drafter such as EAGLE-3 takes from the target's layers."""

    # Their names in `IntermediateTensors`: those from earlier PP stages, and this stage's own.
    received_names: tuple[str, ...] = ()
    local_names: tuple[str, ...] = ()
    # Runs on the last stage. Takes them concatenated, [num_tokens, n * hidden_size], and the
    # positions. Returns further columns for the model's output, or None.
    consume: Callable[[Tensor, Tensor], Tensor | None] | None = None


# From a step's token ids to keyword arguments for the model, which add to or replace the defaults.
ExtraKwargs = Callable[[Tensor], dict[str, Any]]


class TargetCall:
    """The `ModelCall` of the served model.

    Between PP stages, the `IntermediateTensors` travel concatenated as one [num_tokens, width].
    """

    is_drafter = False
    logit_input: LogitInput | None = None
    routed_experts: RoutedExpertsRecorder | None = None

    def __init__(
        self,
        config: VllmConfig,
        model: Any,
        parallel: ParallelSetup,
        limits: BufferLimits,
        aux: AuxHiddenStates,
    ) -> None:
        ranks, self._pcp_group = parallel.ranks, parallel.context_parallel.pcp_group
        self._model, self._aux, self._shapes = model, aux, dict[str, torch.Size]()
        self.max_num_logits = max_num_logits(config)
        max_len, dtype = config.model_config.max_model_len, dtype_of(config)
        self.metadata_builders: Sequence[MetadataBuilder] = install_dynamic_rope(
            model, config.model_config, max_len, dtype, limits
        )
        extend_rope_tables(model, max_len)
        self._extra_kwargs: list[ExtraKwargs] = []
        self._hidden_size: int | None = None
        self.input_hidden_states: Tensor | None = None
        if ranks.layout.pp_size == 1:
            return
        tensors = model.make_empty_intermediate_tensors(1, dtype, "cpu").tensors
        if any(len(tensor) != 1 or tensor.dtype != dtype for tensor in tensors.values()):
            raise StartupError(
                "Piton cannot pass this model's intermediate tensors between pipeline stages. "
                f"Leave out --pipeline-parallel-size {ranks.layout.pp_size}."
            )
        self._shapes = {name: tensor.shape[1:] for name, tensor in tensors.items()}
        self._shapes |= dict.fromkeys(
            aux.received_names, torch.Size([config.model_config.get_hidden_size()])
        )
        if not ranks.is_first_stage:
            width = sum(shape.numel() for shape in self._shapes.values())
            self.input_hidden_states = torch.zeros(
                limits.max_num_tokens, width, dtype=dtype, device=limits.device
            )

    def add_input(self, builder: MetadataBuilder, kwargs: ExtraKwargs | None = None) -> None:
        """Have `builder` filled before each call, and pass the result of `kwargs` to the model."""
        self.metadata_builders = (*self.metadata_builders, builder)
        self._extra_kwargs += filter(None, [kwargs])

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Return the hidden states, or before the last PP stage the tensor to send to the next."""
        received = self._split_received(token_ids.shape[0])
        received_aux = {name: received.pop(name) for name in self._aux.received_names}
        kwargs = {
            "input_ids": token_ids,
            "positions": positions,
            "intermediate_tensors": IntermediateTensors(received) if received else None,
            "inputs_embeds": None,
        }
        for extra_kwargs in self._extra_kwargs:
            kwargs |= extra_kwargs(token_ids)
        result = self._model(**kwargs)
        if self.routed_experts:
            self.routed_experts.record()
        if isinstance(result, IntermediateTensors):
            tensors = result.tensors | received_aux
            return torch.cat(
                [tensors[name].flatten(1) for name in (*self._shapes, *self._aux.local_names)],
                dim=1,
            )
        output, local_aux = result if isinstance(result, tuple) else (result, ())
        if self._aux.consume:
            self._hidden_size = output.shape[1]
            extra = self._aux.consume(
                torch.cat([*received_aux.values(), *local_aux], dim=1), positions
            )
            output = output if extra is None else torch.cat((output, extra), dim=1)
        return self._pcp_group.all_gather_tokens(output)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [n, vocab_size], ignoring any auxiliary columns of `hidden_states`."""
        return self._model.compute_logits(hidden_states[:, : self._hidden_size])

    def _split_received(self, num_tokens: int) -> dict[str, Tensor]:
        """Return the previous PP stage's intermediate tensors by name."""
        if self.input_hidden_states is None:
            return {}
        parts = self.input_hidden_states[:num_tokens].split(
            [shape.numel() for shape in self._shapes.values()], dim=1
        )
        # Copies, since model code views them and changes them in place.
        copies = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        shapes = self._shapes.items()
        return {
            name: copy.unflatten(1, shape)
            for (name, shape), copy in zip(shapes, copies, strict=True)
        }
