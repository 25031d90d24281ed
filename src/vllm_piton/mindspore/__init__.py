"""Serves models that are written in MindSpore. See docs/guides/mindspore.md."""

from typing import TYPE_CHECKING, Any

from vllm_piton.plugin.config.mindspore_registry import register

if TYPE_CHECKING:
    from vllm_piton.plugin.models.mindspore.rank import Rank

__all__ = ["Rank", "register"]


def __getattr__(name: str) -> Any:
    """Every process of vLLM's registers, and only a worker should import MindSpore."""
    if name != "Rank":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm_piton.plugin.models.mindspore.rank import Rank

    return Rank
