"""vLLM's forward context for one pass, through which layers read the step's metadata."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import (
    create_forward_context,
    get_forward_context,
    override_forward_context,
)

from vllm_piton.plugin.layers.moe import EPMetadata


def step_context(
    config: VllmConfig, attention: Any, experts: EPMetadata
) -> AbstractContextManager[Any]:
    """Not vLLM's `set_forward_context`, which would make collectives of its own."""
    own = {"experts": experts, "shared": {}}
    return override_forward_context(
        create_forward_context(attention, config, additional_kwargs=own)
    )


def forward_pass_scratch() -> dict[Any, Tensor]:
    """What a layer leaves here, the later layers of the same pass find."""
    return get_forward_context().additional_kwargs["shared"]
