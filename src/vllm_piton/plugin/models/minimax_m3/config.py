"""Reads what each layer of MiniMax M3 is from its config, and refuses what Piton cannot serve."""

from typing import Any

from vllm_piton.attention_metadata.block_sparse import BlockSelection
from vllm_piton.errors import StartupError

# transformers has both names for a block-sparse layer.
_SPARSE_LAYER_TYPES = "minimax_m3_sparse", "indexed_attention"
# Keys that neither vLLM nor transformers reads, since they compute only the published value.
_FIXED_KEYS = (
    ("attention_output_gate", False),
    ("qk_norm_type", "per_head"),
    ("scoring_func", "sigmoid"),
    ("use_gemma_norm", True),
    ("use_qk_norm", True),
)
# The gain of the sigmoid in the activation `quick_gelu`.
_SWIGLU_ALPHA = 1.702


def is_sparse_layer(hf_config: Any, layer: int) -> bool:
    """Return whether a layer's attention is block-sparse. The others attend to all keys."""
    return hf_config.layer_types[layer] in _SPARSE_LAYER_TYPES


def has_experts(hf_config: Any, layer: int) -> bool:
    """Return whether a layer's MLP is an MoE."""
    return hf_config.mlp_layer_types[layer] == "sparse"


def block_selection(hf_config: Any) -> BlockSelection:
    """Return how the block-sparse layers select their keys."""
    return BlockSelection(
        hf_config.index_block_size, hf_config.index_topk_blocks, hf_config.index_local_blocks
    )


def check_config(hf_config: Any) -> None:
    """Raise `StartupError` for a language model that is not as vLLM defines MiniMax M3."""
    layer_types = {"full_attention", *_SPARSE_LAYER_TYPES}
    _, top_k, num_local_blocks = block_selection(hf_config)
    for key, is_supported, needed in (
        *((key, getattr(hf_config, key, x) == x, x) for key, x in _FIXED_KEYS),
        ("swiglu_alpha", hf_config.swiglu_alpha == _SWIGLU_ALPHA, _SWIGLU_ALPHA),
        ("swiglu_limit", hf_config.swiglu_limit > 0, "positive"),
        (
            "layer_types",
            set(hf_config.layer_types) <= layer_types,
            "full or block-sparse attention",
        ),
        ("index_head_dim", hf_config.index_head_dim == hf_config.head_dim, "head_dim"),
        (
            "index_n_heads",
            hf_config.index_n_heads == hf_config.num_key_value_heads,
            "num_key_value_heads",
        ),
        ("index_block_size", hf_config.index_block_size > 0, "positive"),
        ("index_local_blocks", 1 <= num_local_blocks <= top_k, "from 1 to index_topk_blocks"),
    ):
        if not is_supported:
            raise StartupError(
                f"Piton's MiniMax M3 needs {key} to be {needed}, but config.json gives "
                f"{getattr(hf_config, key)}. Choose another model."
            )
