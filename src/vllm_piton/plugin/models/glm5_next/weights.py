"""How the tensors of a GLM-5.3 checkpoint map to the parameters of Piton's classes."""

import re
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from vllm_piton.plugin.models.merged_weights import load_with_merged

Weights = Iterable[tuple[str, Tensor]]

_RENAMES = (
    (r"^model\.language_model\.", "model."),
    (r"\.(hc_attn|hc_ffn)_", r".\1."),
    (r"\.index_kpool_compress_gate$", ".index_kpool_compress_gate.weight"),
    # For a checkpoint with the names of transformers' modules, as quantizers save it.
    (r"\.(attn|ffn)_hc\.", r".hc_\1."),
    (r"\.forget_gate\.", "."),
)
_MERGED = (
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("conv1d", ("q_conv1d", "k_conv1d", "v_conv1d")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("wk_gate_weights_proj", ("wk", "index_kpool_compress_gate", "weights_proj")),
)
VISION_PREFIX = "model.visual."


def language_weights(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Yield all but the vision tower's tensors, as `model.*` and `lm_head.*`."""
    for name, tensor in weights:
        if name.startswith(VISION_PREFIX):
            continue
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if name.endswith(".conv1d.weight"):
            for part, rows in zip("qkv", tensor.chunk(3), strict=True):
                yield name.replace(".conv1d.", f".{part}_conv1d."), rows
        else:
            yield name, tensor


def load(module: nn.Module, weights: Weights) -> set[str]:
    """Load `weights`, named as `module`'s parameters or as the parts of merged ones."""
    return load_with_merged(module, weights, _MERGED)
