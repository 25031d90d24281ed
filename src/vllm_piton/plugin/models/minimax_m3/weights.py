"""How the tensors of a MiniMax M3 checkpoint map to the parameters of the language model."""

import re
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from vllm_piton.plugin.config.preflight import layer_index_of

Weights = Iterable[tuple[str, Tensor]]

VISION_PREFIXES = "vision_tower.", "multi_modal_projector.", "patch_merge_mlp."
_RENAMES = (
    (r"^language_model\.", ""),
    # For a checkpoint with the names of transformers' modules, as it saves the language model.
    (r"^model\.language_model\.", "model."),
    (r"\.indexer\.", ".index_"),
    (r"\.mlp\.gate\.e_score_correction_bias$", ".block_sparse_moe.e_score_correction_bias"),
    (r"\.mlp\.(experts|gate|shared_experts)\.", r".block_sparse_moe.\1."),
    (r"(\.experts\.\d+)\.gate_proj\.", r"\1.w1."),
    (r"(\.experts\.\d+)\.down_proj\.", r"\1.w2."),
    (r"(\.experts\.\d+)\.up_proj\.", r"\1.w3."),
)
_QKV_PARTS = "q", "k", "v", "index_q", "index_k"


def _by_expert(name: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Split one of transformers' stacks [num_experts, N, K] into the published matrices."""
    experts, _, projection = name.rpartition(".")
    parts = ("w2",) if projection == "down_proj" else ("w1", "w3")
    for expert, matrix in enumerate(stack):
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
            yield f"{experts}.{expert}.{part}.weight", rows


def _language_weights(weights: Weights, num_layers: int) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        is_mtp = "mtp" in name.split(".") or (layer_index_of(name) or 0) >= num_layers
        if is_mtp or name.startswith(VISION_PREFIXES):
            continue
        if name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            yield from _by_expert(name, tensor)
        else:
            yield name, tensor


def load_language_model(model: nn.Module, weights: Weights, num_layers: int) -> set[str]:
    """Load a checkpoint's tensors, except those of the vision tower and of any MTP module."""
    mapper = WeightsMapper(
        orig_to_new_stacked={f".{part}_proj.": (".qkv_proj.", part) for part in _QKV_PARTS}
        | {".gate_proj.": (".gate_up_proj.", 0), ".up_proj.": (".gate_up_proj.", 1)}
    )
    named = _language_weights(weights, num_layers)
    return AutoWeightsLoader(model).load_weights(named, mapper=mapper)
