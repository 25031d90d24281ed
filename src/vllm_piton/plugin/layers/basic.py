"""Replacements for vLLM's layers. Importing this module registers them."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import ir
from vllm.model_executor.layers import activation, layernorm
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import deepseek_scaling_rope
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_piton import ops
from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.weights import WeightUsage
from vllm_piton.errors import StartupError
from vllm_piton.parallel.finegrained_tp import UNSHARDED, apply_reshards
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.layout import TIED_LM_HEAD_MISMATCH
from vllm_piton.quant.matrix import Matrix


def _as_rows(x: Tensor) -> Tensor:
    """x as [rows, width], with each row contiguous."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def _as_heads(x: Tensor) -> Tensor:
    """x as [rows, heads, width] if it has heads. Those of a fused projection then need no copy."""
    heads = x.flatten(0, -3) if x.dim() > 3 or (x.dim() == 3 and not x.is_contiguous()) else None
    return heads if heads is not None and heads.stride(-1) == 1 else _as_rows(x)


def is_sharded_vocab_layer(layer: nn.Module) -> bool:
    """Whether Piton has cut this embedding or head among ranks."""
    return "as_head" in vars(layer)


class PackedLinearMethod(UnquantizedLinearMethod):
    """The method of every layer that shares one packed matrix.

    A matrix has several parts if the checkpoint quantizes the projections in it differently.
    """

    def __init__(self, parts: Sequence[Matrix], usage: WeightUsage, device: Device) -> None:
        self.dtype, self.in_features = usage.dtype, parts[0].shape[1]
        self.weights = [device.weights.pack(part, usage) for part in parts]
        self._widths = [part.shape[0] for part in parts]
        self.out_features = sum(self._widths)
        # That of the input, if None.
        self.out_dtype: torch.dtype | None = None
        # If the multiply also adds up the ranks' products.
        self.all_reduce_group: Group | None = None
        # From its product and its rows, to the product with LoRA.
        self.apply_lora: Callable[[Tensor, Tensor], Tensor] | None = None

    def apply(
        self,
        layer: nn.Module,
        x: Tensor,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        rows, dtype = _as_rows(x).to(self.dtype), dtype or self.out_dtype or x.dtype
        outs, start = [], 0
        for weight, width in zip(self.weights, self._widths, strict=True):
            own_bias = (
                bias if bias is None or len(self.weights) == 1 else bias[start : start + width]
            )
            given = rows, weight, own_bias, width, dtype
            group = self.all_reduce_group
            outs.append(ops.linear_all_reduce(*given, group.name) if group else ops.linear(*given))
            start += width
        out = outs[0] if len(outs) == 1 else torch.cat(outs, dim=1)
        return (self.apply_lora(out, rows) if self.apply_lora else out).view(*x.shape[:-1], start)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        (weight,), (vocabulary,) = self.weights, self._widths
        first = layer.shard_indices.org_vocab_start_index if is_sharded_vocab_layer(layer) else None
        out = ops.embedding(
            ids.reshape(-1), weight, vocabulary, self.in_features, self.dtype, first
        )
        return out.view(*ids.shape, self.in_features)


@ir.ops.rms_norm.register_impl(
    "piton", supports_args=lambda x, weight, epsilon, variance_size=None: variance_size is None
)
def _rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    return ops.rms_norm(_as_heads(x), weight, epsilon).view(x.shape)


@ir.ops.fused_add_rms_norm.register_impl(
    "piton",
    supports_args=lambda x, x_residual, weight, epsilon, variance_size=None: (
        variance_size is None and x.dtype == x_residual.dtype
    ),
)
def _add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    normed, total = ops.add_rms_norm(_as_rows(x), _as_rows(x_residual), weight, epsilon)
    return normed.view(x.shape), total.view(x.shape)


def _has_one_dtype(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> bool:
    return query.dtype == key.dtype == cos_sin_cache.dtype


def rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    positions = positions.flatten()
    query_heads, key_heads = (x.view(positions.shape[0], -1, head_size) for x in (query, key))
    turned = ops.rotary(query_heads, key_heads, positions, cos_sin_cache, not is_neox)
    return turned[0].view(query.shape), turned[1].view(key.shape)


ir.ops.rotary_embedding.register_impl("piton", supports_args=_has_one_dtype)(rotary)


def _turned(
    layer: Any,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None = None,
    *others: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    if key is None or key.dtype != query.dtype or any(each is not None for each in others):
        return layer.forward_native(positions, query, key, *others)
    table = layer._match_cos_sin_cache_dtype(query)
    return rotary(positions, query, key, layer.head_size, table, layer.is_neox_style)


@deepseek_scaling_rope.DeepseekScalingRotaryEmbedding.register_oot
class DeepseekScalingRotaryEmbedding(deepseek_scaling_rope.DeepseekScalingRotaryEmbedding):
    def forward_oot(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return _turned(self, positions, query, key, offsets)


@layernorm.LayerNorm.register_oot
class LayerNorm(layernorm.LayerNorm):
    def forward_oot(self, x: Tensor) -> Tensor:
        return ops.layer_norm(_as_heads(x), self.weight, self.bias, self.eps).view(x.shape)


def _layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return ops.layer_norm(_as_heads(x), norm.weight, norm.bias, norm.eps).view(x.shape)


def replace_torch_linears(model: nn.Module, exclude: Container[nn.Module] = ()) -> None:
    """Puts vLLM's in the place of torch's own, before they are loaded, so that they get packed."""
    for path, parent in list(model.named_modules()):
        # Its own code reads the matrix.
        for name, plain in (
            () if isinstance(parent, nn.MultiheadAttention) else list(parent.named_children())
        ):
            if type(plain) is nn.Linear and plain not in exclude:
                sizes = plain.in_features, plain.out_features, plain.bias is not None
                prefix = f"{path}.{name}".lstrip(".")
                setattr(parent, name, ReplicatedLinear(*sizes, prefix=prefix, return_bias=False))


def replace_torch_norms_and_gelus(model: nn.Module) -> None:
    """torch's own, which vLLM has no way to replace. Its GELU is not exact on every device."""
    for layer in model.modules():
        if type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1:
            vars(layer)["forward"] = partial(_layer_norm, layer)
        elif type(layer) is nn.GELU:
            kind = "gelu_tanh" if layer.approximate == "tanh" else "gelu"
            vars(layer)["forward"] = partial(_activated, kind=kind)


def _gated(x: Tensor, kind: str) -> Tensor:
    return ops.gated_activation(_as_rows(x), kind).view(*x.shape[:-1], -1)


def _activated(x: Tensor, kind: str) -> Tensor:
    return ops.activation(_as_rows(x), kind).view(x.shape)


@activation.SiluAndMul.register_oot
class SiluAndMul(activation.SiluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return _gated(x, "silu")


@activation.GeluAndMul.register_oot
class GeluAndMul(activation.GeluAndMul):
    def forward_oot(self, x: Tensor) -> Tensor:
        return _gated(x, "gelu_tanh" if self.approximate == "tanh" else "gelu")


@activation.GELU.register_oot
class GELU(activation.GELU):
    def forward_oot(self, x: Tensor) -> Tensor:
        return _activated(x, "gelu")


@activation.QuickGELU.register_oot
class QuickGELU(activation.QuickGELU):
    def forward_oot(self, x: Tensor) -> Tensor:
        return _activated(x, "quick_gelu")


@activation.GELUTanh.register_oot
class GELUTanh(activation.GELUTanh):
    def forward_oot(self, x: Tensor) -> Tensor:
        return _activated(x, "gelu_tanh")


@activation.NewGELU.register_oot
class NewGELU(activation.NewGELU):
    def forward_oot(self, x: Tensor) -> Tensor:
        return _activated(x, "gelu_tanh")


@LogitsProcessor.register_oot
class Logits(LogitsProcessor):
    """Gives float32 logits whatever `head_dtype` says: bfloat16 would round them by up to 0.06."""

    def forward(
        self,
        lm_head: VocabParallelEmbedding,
        hidden_states: Tensor,
        embedding_bias: Tensor | None = None,
        skip_gather: bool = False,
    ) -> Tensor | None:
        method = lm_head.quant_method
        if self.logits_as_input or not isinstance(method, PackedLinearMethod):
            return super().forward(lm_head, hidden_states, embedding_bias, skip_gather)
        own = vars(lm_head).get("as_head") or UNSHARDED
        if own.tp_size * lm_head.num_embeddings_per_partition != lm_head.num_embeddings_padded:
            raise StartupError(TIED_LM_HEAD_MISMATCH)
        rows = apply_reshards(own.before, _as_rows(hidden_states))
        logits = apply_reshards(
            own.after, method.apply(lm_head, rows, embedding_bias, torch.float32)
        )
        logits = logits.view(*hidden_states.shape[:-1], -1)
        logits = logits[..., : self.org_vocab_size]
        if self.soft_cap is not None:
            logits = _activated(logits / self.soft_cap, "tanh") * self.soft_cap
        return logits if self.scale == 1 else logits * self.scale
