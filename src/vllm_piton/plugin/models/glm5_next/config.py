"""Reads what each of GLM-5.3's layers is from its config, and refuses what Piton cannot serve."""

from typing import Any

from vllm.config import VllmConfig

from vllm_piton.errors import StartupError
from vllm_piton.plugin.models.kimi.attention import KDAConfig


def is_kda_layer(hf_config: Any, layer: int) -> bool:
    """Return whether a layer has KDA. The others have sparse MLA, as any MTP layer does."""
    return hf_config.layer_types[layer : layer + 1] == ["linear_attention"]


def has_indexer(hf_config: Any, layer: int) -> bool:
    """Return whether a sparse MLA layer selects its own tokens, and not an earlier layer's."""
    return hf_config.indexer_types[layer : layer + 1] != ["shared"] or is_mtp(hf_config, layer)


def is_mtp(hf_config: Any, layer: int) -> bool:
    """Return whether a layer is for multi-token prediction. Those follow the model's last layer."""
    return layer >= hf_config.num_hidden_layers


def has_experts(hf_config: Any, layer: int) -> bool:
    """Return whether a layer's MLP is an MoE. An MTP layer's is like the last layer's."""
    return hf_config.mlp_layer_types[: layer + 1][-1] == "sparse"


def num_streams(hf_config: Any) -> int:
    """Return the number of residual streams, or 0 for a model without hyper-connections."""
    return hf_config.hc_mult if getattr(hf_config, "mhc", True) else 0


def kda_config(hf_config: Any) -> KDAConfig:
    """Return the sizes and the gate of the KDA layers."""
    sizes = hf_config.linear_num_heads, hf_config.linear_head_dim, hf_config.linear_conv_kernel_dim
    return KDAConfig(*sizes, min_log_decay=hf_config.linear_lower_bound)


def check_config(config: VllmConfig, hf_config: Any) -> None:
    """Raise `StartupError` for a model that vLLM does not define, or an unfit `--block-size`."""
    pool_size, block_size = hf_config.index_kpool, config.cache_config.block_size
    for key, is_supported, needed in (
        ("hidden_act", hf_config.hidden_act == "silu", "silu"),
        ("index_kpool", pool_size > 1, "at least 2"),
        ("index_topk", hf_config.index_topk >= pool_size, "at least index_kpool"),
        ("index_kpool_always_select_tail", hf_config.index_kpool_always_select_tail, "true"),
    ):
        if not is_supported:
            raise StartupError(
                f"Piton's GLM-5.3 needs {key} to be {needed}, but config.json has "
                f"{getattr(hf_config, key)}. Choose another model."
            )
    # A block, and so a prefix cache hit, must end with a complete pool.
    if block_size % pool_size:
        raise StartupError(
            f"--block-size is {block_size}, but this model's indexer pools {pool_size} tokens "
            f"(index_kpool). Set it to a multiple of {pool_size}."
        )


def check_stage(hf_config: Any, layers: range) -> None:
    """Raise `StartupError` if a PP stage's `layers` reuse a selection that none of them makes."""
    first = next((layer for layer in layers if not is_kda_layer(hf_config, layer)), None)
    if first is not None and not has_indexer(hf_config, first):
        way_out = (
            "Set VLLM_PP_LAYER_PARTITION so that each stage's first sparse layer has an indexer"
            if layers.start
            else "Correct indexer_types in config.json"
        )
        raise StartupError(
            f"Layer {first} reuses the top-k indices of an earlier layer's indexer, but no layer "
            f"from {layers.start} on has one before it. {way_out}."
        )
