"""Makes a model's dynamic NTK and LongRoPE layers scale RoPE by each token's own request.

transformers' layers would scale by the largest position in the batch. vLLM's would scale by the
engine's `max_model_len`, or never scale at all.
"""

import math
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from vllm.config import ModelConfig
from vllm.model_executor.layers.rotary_embedding import (
    DynamicNTKScalingRotaryEmbedding,
    Phi3LongRoPEScaledRotaryEmbedding,
)
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_piton.attention_metadata.rope import DYNAMIC, LONGROPE, CosSin, RopeBuilder, RopeScaling
from vllm_piton.batch.inputs import BufferLimits
from vllm_piton.errors import StartupError
from vllm_piton.plugin.config.rope import rope_scaling_of, rope_scalings_of
from vllm_piton.plugin.layers.basic import rotary

_VLLM_LAYERS = DynamicNTKScalingRotaryEmbedding, Phi3LongRoPEScaledRotaryEmbedding


def install_dynamic_rope(
    model: nn.Module, config: ModelConfig, max_len: int, dtype: torch.dtype, limits: BufferLimits
) -> list[RopeBuilder]:
    """Make the model's dynamic NTK and LongRoPE layers read their cos/sin from `RopeBuilder`s.

    Return those builders, which the caller must fill before each forward pass.
    """
    installer = _Installer(config, max_len, dtype, limits)
    installer.install(model)
    return installer.builders


class _Installer:
    def __init__(
        self, config: ModelConfig, max_len: int, dtype: torch.dtype, limits: BufferLimits
    ) -> None:
        self._config, self._max_len, self._dtype, self._limits = config, max_len, dtype, limits
        self.builders: list[RopeBuilder] = []

    def install(self, model: Any) -> None:
        if self._config.supports_multimodal_inputs and hasattr(model, "get_language_model"):
            model = model.get_language_model()
        replacements: dict[nn.Module, nn.Module] = {}
        for parent in list(model.modules()):
            if all(hasattr(parent, x) for x in ("rope_type", "max_seq_len_cached", "config")):
                self._install_in_transformers_layer(parent)
            for name, layer in list(parent.named_children()):
                if isinstance(layer, _VLLM_LAYERS):
                    if layer not in replacements:
                        replacements[layer] = self._replacement(layer)
                    setattr(parent, name, replacements[layer])

    def _add_builder(self, scaling: RopeScaling, cos_sin: CosSin) -> RopeBuilder:
        config = self._config
        if scaling.trained_len < self._max_len:
            # The scheduler salts a request's block hashes by the scalings that the config states.
            needs_salt = config.runner_type != "draft" and config.attn_type != "encoder_only"
            if config.uses_mrope or (needs_salt and scaling not in rope_scalings_of(config)):
                raise StartupError(
                    f"Piton cannot scale this model's {scaling.kind} RoPE for each request. Pass "
                    f"--max-model-len {scaling.trained_len}."
                )
        self.builders.append(builder := RopeBuilder(scaling, cos_sin, self._max_len, self._limits))
        return builder

    def _replacement(self, layer: Any) -> nn.Module:
        """Return a changed copy of a RoPE layer, which vLLM shares among a process's models."""
        if isinstance(layer, DynamicNTKScalingRotaryEmbedding):
            # MiniMax M2 gives its layers the engine's length, and not the one in its config.
            configured = (x for x in rope_scalings_of(self._config) if x.kind == DYNAMIC)
            scaling = next(configured, RopeScaling(DYNAMIC, layer.max_trained_positions))
            if self._max_len <= scaling.trained_len == layer.max_position_embeddings:
                return layer
            cos_sin = partial(_dynamic_ntk, layer, scaling.trained_len, self._dtype)
            builder = self._add_builder(scaling, cos_sin)
        else:
            scaling = RopeScaling(LONGROPE, layer.original_max_position_embeddings)
            mscale = _configured_mscale(layer, self._config.hf_text_config)
            builder = self._add_builder(scaling, partial(_longrope, layer, mscale, self._dtype))
        replacement = copy(layer)
        is_neox = getattr(layer, "is_neox_style", True)
        vars(replacement)["forward"] = partial(_vllm_forward, builder, layer.head_size, is_neox)
        return replacement

    def _install_in_transformers_layer(self, layer: Any) -> None:
        # Take the RoPE type from the config, since vLLM may have set the layer's to "default".
        parameters = layer.config.rope_parameters
        look_ups: dict[str | None, Callable[[int], Any]] = {}
        for layer_type in layer.rope_type if isinstance(layer.rope_type, dict) else [None]:
            scaling = rope_scaling_of(
                parameters[layer_type] if layer_type else parameters or {}, layer.config
            )
            if scaling and scaling.trained_len < self._max_len:
                rope = _TransformersRope(layer, layer_type, scaling.kind, self._dtype)
                look_ups[layer_type] = partial(
                    rope.look_up, self._add_builder(scaling, rope.cos_sin)
                )
        if look_ups:
            vars(layer)["forward"] = partial(_transformers_forward, layer, look_ups)


def _vllm_forward(
    builder: RopeBuilder,
    head_size: int,
    is_neox: bool,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Replace a vLLM RoPE layer's `forward`. A layer that shares a KV cache passes no key."""
    indices, (table,) = builder.indices(positions.shape[0]), builder.tables
    rotated = rotary(indices, query, query if key is None else key, head_size, table, is_neox)
    return rotated[0], None if key is None else rotated[1]


def _table(positions: Tensor, inv_freq: Tensor, mscale: float, dtype: torch.dtype) -> list[Tensor]:
    angles = positions.float()[:, None] * inv_freq
    return [(torch.cat((angles.cos(), angles.sin()), dim=1) * mscale).to(dtype)]


def _dynamic_ntk(
    layer: Any, trained_len: int, dtype: torch.dtype, positions: Tensor, length: int
) -> list[Tensor]:
    factor, dim = layer.scaling_factor, layer.rotary_dim
    stretch = factor * length / trained_len - (factor - 1)
    inv_freq = layer._compute_inv_freq(layer.base * stretch ** (dim / (dim - 2)))
    return _table(positions, inv_freq, 1.0, dtype)


def _longrope(
    layer: Any, mscale: float | None, dtype: torch.dtype, positions: Tensor, length: int
) -> list[Tensor]:
    is_long = length > layer.original_max_position_embeddings
    inv_freq = layer._compute_inv_freq(layer.long_factor if is_long else layer.short_factor)
    mscale = mscale or (layer.long_mscale if is_long else layer.short_mscale)
    return _table(positions, inv_freq, mscale, dtype)


def _configured_mscale(layer: Any, hf_config: Any) -> float | None:
    """Return LongRoPE's scale by `attention_factor` or `factor`, which only transformers reads."""
    for rope in iter_rope_parameters(hf_config):
        if rope.get("long_factor") == layer.long_factor and "long_mscale" not in rope:
            if rope.get("attention_factor") or not rope.get("factor"):
                return rope.get("attention_factor")
            trained_len = layer.original_max_position_embeddings
            return math.sqrt(1 + math.log(max(rope["factor"], 1), trained_len))
    return None


class _TransformersRope:
    """Runs a host copy of a transformers RoPE layer, with its frequencies fixed for a given length.

    Models lay out their cos and sin in several ways, and only the layer's own code knows which.
    Most repeat each in two halves. Such a pair is kept as one table, which graph mode can fuse.
    """

    def __init__(self, layer: Any, layer_type: str | None, kind: str, dtype: torch.dtype) -> None:
        self._layer = copy(layer)
        vars(self._layer)["_buffers"] = {name: x.cpu() for name, x in layer.named_buffers()}
        self._layer.rope_type = {layer_type: "default"} if layer_type else "default"
        self._inv_freq_name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
        self._options = {"layer_type": layer_type} if layer_type else {}
        self._frequencies = partial(ROPE_INIT_FUNCTIONS[kind], layer.config, **self._options)
        self._like = torch.empty(0, dtype=dtype)
        sample = self._run(torch.arange(8), 8)
        self._in_halves = len(sample) == 2 and all(torch.equal(*x.chunk(2, 1)) for x in sample)

    def _run(self, positions: Tensor, length: int) -> list[Tensor]:
        inv_freq, _ = self._frequencies(seq_len=length)
        setattr(self._layer, self._inv_freq_name, inv_freq)
        result = self._layer.forward(self._like, positions[None], **self._options)
        return [batch[0] for batch in (result if isinstance(result, tuple) else [result])]

    def cos_sin(self, positions: Tensor, length: int) -> list[Tensor]:
        """Return the rows of a `RopeBuilder`'s tables for `positions` in a sequence of `length`."""
        rows = self._run(positions, length)
        return [torch.cat([x.chunk(2, 1)[0] for x in rows], 1)] if self._in_halves else rows

    def look_up(self, builder: RopeBuilder, num_tokens: int) -> Any:
        """Return the step's RoPE angles from `builder.tables`, as the transformers layer would.

        That is (cos, sin), each [1, num_tokens, rotary_dim], or one tensor for a layer that returns
        one.
        """
        rows = [torch.embedding(table, builder.indices(num_tokens)) for table in builder.tables]
        if self._in_halves:
            rows = [torch.cat((half, half), 1) for half in rows[0].chunk(2, 1)]
        return tuple(x[None] for x in rows) if len(rows) > 1 else rows[0][None]


def _transformers_forward(
    layer: Any,
    look_ups: dict[str | None, Callable[[int], Any]],
    x: Tensor,
    position_ids: Tensor,
    layer_type: str | None = None,
) -> Any:
    """Replace a transformers RoPE layer's `forward`. `position_ids` is [1, num_tokens].

    A layer type without scaling runs the layer's own code.
    """
    if look_up := look_ups.get(layer_type):
        return look_up(position_ids.shape[-1])
    return type(layer).forward(layer, x, position_ids, layer_type)
