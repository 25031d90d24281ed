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
    config: VllmConfig, attn_metadata: Any, ep_metadata: EPMetadata
) -> AbstractContextManager[Any]:
    """Return the context to run one forward pass in.

    `attn_metadata` maps layer names to their metadata, or is None before the KV cache exists.
    vLLM's `set_forward_context` is not used, because it makes collective calls of its own.
    """
    extras = {"experts": ep_metadata, "shared": {}}
    return override_forward_context(
        create_forward_context(attn_metadata, config, additional_kwargs=extras)
    )


def forward_pass_scratch() -> dict[Any, Tensor]:
    """Return a dict in which a layer can leave tensors for later layers of this forward pass."""
    return get_forward_context().additional_kwargs["shared"]
