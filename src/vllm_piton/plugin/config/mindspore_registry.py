"""Maps an architecture to the MindSpore Cell that serves it under `--model-impl mindspore`.

Cells that users register are kept in vLLM's `ModelRegistry`, so this module has no mutable state.
"""

from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.models import ModelRegistry, VllmModelForTextGeneration

from vllm_piton.errors import StartupError

MODEL_IMPL = "mindspore"
_REGISTRY_PREFIX = "MindSpore:"
# These Cells write the same KV cache as vLLM's torch models do.
_BUILT_IN_CELLS = MappingProxyType(
    {
        "LlamaForCausalLM": "vllm_piton.mindspore.llama:Llama",
        "Qwen2ForCausalLM": "vllm_piton.mindspore.llama:Llama",
        "DeepseekV3ForCausalLM": "vllm_piton.mindspore.deepseek_v3:DeepseekV3",
    }
)


class _CellStub(VllmModelForTextGeneration, nn.Module):
    """The model class that vLLM's registry inspects in place of a Cell. It is never built."""

    cell: type | str


def register(architecture: str, cell: type | str) -> None:
    """Serve a config.json's `architecture` with `cell`, a class or a "module:Class" string."""
    if not (isinstance(cell, type) or (isinstance(cell, str) and ":" in cell)):
        raise TypeError(f"A Cell is registered as its class or as 'module:Class', not as {cell!r}.")
    stub = type(architecture, (_CellStub,), {"cell": cell})
    ModelRegistry.register_model(_REGISTRY_PREFIX + architecture, stub)
    # vLLM needs some class for the architecture. If it has one already, that stays the default.
    if architecture not in ModelRegistry.models:
        ModelRegistry.register_model(architecture, stub)


def is_mindspore(model: ModelConfig) -> bool:
    """Return whether the engine was started with `--model-impl mindspore`."""
    return model.model_impl == MODEL_IMPL


def is_mindspore_only(model: ModelConfig) -> bool:
    """Return whether the model's architecture has a registered Cell and no torch class."""
    registered = ModelRegistry.models.get(model.architecture)
    return _CellStub in getattr(registered, "model_cls", object).__mro__


def _cells_by_architecture() -> dict[str, Any]:
    registered: dict[str, Any] = ModelRegistry.models
    return _BUILT_IN_CELLS | {
        name.removeprefix(_REGISTRY_PREFIX): registered[name].model_cls.cell
        for name in registered
        if name.startswith(_REGISTRY_PREFIX)
    }


def cell_for(model: ModelConfig) -> type | str:
    """Return the model's Cell as a class or "module:Class" string, or raise `StartupError`."""
    cells = _cells_by_architecture()
    for architecture in model.architectures:
        if architecture in cells:
            return cells[architecture]
    raise StartupError(
        f"No MindSpore Cell is registered for {', '.join(model.architectures)}, only for "
        f"{', '.join(cells)}. Register one as docs/guides/mindspore.md shows, or leave out "
        "--model-impl."
    )


def import_cell(cell: type | str) -> type:
    """Return the class of a Cell, importing its module if `cell` is a "module:Class" string."""
    try:
        return resolve_name(cell) if isinstance(cell, str) else cell
    except (ImportError, AttributeError, ValueError) as error:
        raise StartupError(f"The MindSpore Cell {cell} cannot be imported: {error}.") from error


def custom_cell_name(model: ModelConfig) -> str | None:
    """Return "module:Class" if a user's Cell serves the model, else None.

    A user's Cell may write another KV cache than vLLM's model of the same architecture does.
    """
    if not is_mindspore(model) or (cell := cell_for(model)) in _BUILT_IN_CELLS.values():
        return None
    return cell if isinstance(cell, str) else f"{cell.__module__}:{cell.__qualname__}"
