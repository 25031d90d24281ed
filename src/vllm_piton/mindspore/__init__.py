"""The public API for serving models written in MindSpore. See docs/guides/mindspore.md."""

from typing import TYPE_CHECKING, Any

from vllm_piton.plugin.config.mindspore_registry import register

if TYPE_CHECKING:
    from vllm_piton.plugin.models.mindspore.rank import Rank

__all__ = ["Rank", "register"]


def __getattr__(name: str) -> Any:
    """Import `Rank` lazily: all of vLLM's processes call `register`, but only workers need it."""
    if name != "Rank":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm_piton.plugin.models.mindspore.rank import Rank

    return Rank
