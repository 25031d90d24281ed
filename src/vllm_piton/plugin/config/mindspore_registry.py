"""Which Cell serves an architecture. vLLM's own registry holds those that users add."""

from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.models import ModelRegistry, VllmModelForTextGeneration

from vllm_piton.errors import StartupError

MODEL_IMPL = "mindspore"
_PREFIX = "MindSpore:"
# These cache the same keys and values as the ordinary models do.
_BUILT_IN = MappingProxyType(
    {
        "LlamaForCausalLM": "vllm_piton.mindspore.llama:Llama",
        "Qwen2ForCausalLM": "vllm_piton.mindspore.llama:Llama",
        "DeepseekV3ForCausalLM": "vllm_piton.mindspore.deepseek_v3:DeepseekV3",
    }
)


class _Entry(VllmModelForTextGeneration, nn.Module):
    """What vLLM inspects in the place of a Cell. It is never built."""

    cell: type | str


def register(architecture: str, cell: type | str) -> None:
    """Makes `cell`, or the one at "module:Class", serve that name of a config.json."""
    if not (isinstance(cell, type) or (isinstance(cell, str) and ":" in cell)):
        raise TypeError(f"A Cell is registered as its class or as 'module:Class', not as {cell!r}.")
    own = type(architecture, (_Entry,), {"cell": cell})
    ModelRegistry.register_model(_PREFIX + architecture, own)
    # vLLM starts only with a class for the name. Where it has one, that stays the default.
    if architecture not in ModelRegistry.models:
        ModelRegistry.register_model(architecture, own)


def is_mindspore(model: ModelConfig) -> bool:
    return model.model_impl == MODEL_IMPL


def is_mindspore_only(model: ModelConfig) -> bool:
    entry = ModelRegistry.models.get(model.architecture)
    return _Entry in getattr(entry, "model_cls", object).__mro__


def _cells() -> dict[str, Any]:
    entries: dict[str, Any] = ModelRegistry.models
    added = (name for name in entries if name.startswith(_PREFIX))
    return _BUILT_IN | {x.removeprefix(_PREFIX): entries[x].model_cls.cell for x in added}


def cell_for(model: ModelConfig) -> type | str:
    cells = _cells()
    for architecture in model.architectures:
        if architecture in cells:
            return cells[architecture]
    raise StartupError(
        f"No MindSpore Cell is registered for {', '.join(model.architectures)}, only for "
        f"{', '.join(cells)}. Register one as docs/guides/mindspore.md shows, or leave out "
        "--model-impl."
    )


def import_cell(cell: type | str) -> type:
    try:
        return resolve_name(cell) if isinstance(cell, str) else cell
    except (ImportError, AttributeError, ValueError) as error:
        raise StartupError(f"The MindSpore Cell {cell} cannot be imported: {error}.") from error


def custom_cell_name(model: ModelConfig) -> str | None:
    """The name of the Cell that serves it, if that may cache other keys than the ordinary model."""
    if not is_mindspore(model) or (cell := cell_for(model)) in _BUILT_IN.values():
        return None
    return cell if isinstance(cell, str) else f"{cell.__module__}:{cell.__qualname__}"
