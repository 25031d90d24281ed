"""Calls a rank's stage of the model, with one tensor in and one out."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.sequence import IntermediateTensors

from vllm_piton.errors import StartupError
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.checkpoint import dtype_of
from vllm_piton.plugin.experts import ExpertInputs


def step_context(
    config: VllmConfig, attention: Any, experts: ExpertInputs
) -> AbstractContextManager[Any]:
    """Not vLLM's `set_forward_context`, which would make collectives of its own."""
    context = create_forward_context(attention, config, additional_kwargs={"experts": experts})
    return override_forward_context(context)


class Stage:
    """What a model passes between stages lies side by side in the rows of one tensor."""

    def __init__(
        self, config: VllmConfig, model: Any, ranks: Ranks, capacity: int, device: torch.device
    ) -> None:
        self._model, self._context, self._shapes = model, ranks.context, dict[str, torch.Size]()
        self.received: Tensor | None = None
        if ranks.layout.pipeline == 1:
            return
        dtype = dtype_of(config)
        passed = model.make_empty_intermediate_tensors(1, dtype, "cpu").tensors
        if any(len(each) != 1 or each.dtype != dtype for each in passed.values()):
            raise StartupError(
                "Piton cannot pass this model's states between stages. Leave out "
                "--pipeline-parallel-size."
            )
        self._shapes = {name: each.shape[1:] for name, each in passed.items()}
        if not ranks.is_first_stage:
            width = sum(shape.numel() for shape in self._shapes.values())
            self.received = torch.zeros(capacity, width, dtype=dtype, device=device)

    def __call__(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        result = self._model(
            input_ids=token_ids,
            positions=positions,
            intermediate_tensors=self._from_earlier_stage(token_ids.shape[0]),
            inputs_embeds=None,
        )
        if isinstance(result, IntermediateTensors):
            return torch.cat([result[name].flatten(1) for name in self._shapes], dim=1)
        return self._context.gather_rows(result)

    def _from_earlier_stage(self, rows: int) -> IntermediateTensors | None:
        if self.received is None:
            return None
        parts = self.received[:rows].split([each.numel() for each in self._shapes.values()], dim=1)
        # Copies, since models view and change them.
        own = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        shapes = self._shapes.items()
        return IntermediateTensors(
            {name: x.unflatten(1, shape) for (name, shape), x in zip(shapes, own, strict=True)}
        )
