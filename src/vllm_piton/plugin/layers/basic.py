"""Linear layers, embeddings, norms, RoPE, activations and logits, on Piton's operators.

Importing this module registers the replacement classes and the implementations of vLLM's IR ops.
"""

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
from vllm_piton.errors import StartupError
from vllm_piton.ops.weight import PackedPart
from vllm_piton.parallel.finegrained_tp import UNSHARDED, apply_reshards
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.layout import TIED_LM_HEAD_MISMATCH


def _as_2d(x: Tensor) -> Tensor:
    """Return `x` as [num_tokens, size], with a contiguous last dimension."""
    flat = x.reshape(-1, x.shape[-1])
    return flat if flat.stride(-1) == 1 else flat.contiguous()


def _as_heads(x: Tensor) -> Tensor:
    """Return `x` as [num_tokens, num_heads, head_size] if it has heads, and otherwise as 2-D.

    The heads of a slice of a fused QKV projection then need no copy.
    """
    heads = x.flatten(0, -3) if x.dim() > 3 or (x.dim() == 3 and not x.is_contiguous()) else None
    return heads if heads is not None and heads.stride(-1) == 1 else _as_2d(x)


def is_sharded_vocab_layer(layer: nn.Module) -> bool:
    """Return whether `apply_finegrained_tp` has sharded this embedding or `lm_head` over ranks."""
    return "lm_head_tp" in vars(layer)


class PackedLinearMethod(UnquantizedLinearMethod):
    """The `quant_method` of a linear layer, embedding or `lm_head`, which owns its packed weight.

    Layers with tied weights share one instance. A fused layer has several `parts` if the checkpoint
    quantizes its projections differently, and then runs one GEMM for each part.
    """

    def __init__(self, parts: Sequence[PackedPart], in_features: int, dtype: torch.dtype) -> None:
        self.dtype, self.in_features = dtype, in_features
        self.weights = [part.weight for part in parts]
        self._part_sizes = [part.out_features for part in parts]
        self.out_features = sum(self._part_sizes)
        # The dtype of the GEMM's result, or None for the input's.
        self.out_dtype: torch.dtype | None = None
        # The TP group, if the all-reduce is fused into the GEMM.
        self.all_reduce_group: Group | None = None
        # Maps the GEMM's result and its input to the result with LoRA added.
        self.apply_lora: Callable[[Tensor, Tensor], Tensor] | None = None

    def apply(
        self,
        layer: nn.Module,
        x: Tensor,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Map `x` [..., in_features] to [..., out_features], in `dtype` if that is given."""
        flat, dtype = _as_2d(x).to(self.dtype), dtype or self.out_dtype or x.dtype
        outs, start = [], 0
        for weight, size in zip(self.weights, self._part_sizes, strict=True):
            part_bias = (
                bias if bias is None or len(self.weights) == 1 else bias[start : start + size]
            )
            arguments = flat, weight, part_bias, size, dtype
            group = self.all_reduce_group
            outs.append(
                ops.linear_all_reduce(*arguments, group.name) if group else ops.linear(*arguments)
            )
            start += size
        out = outs[0] if len(outs) == 1 else torch.cat(outs, dim=1)
        return (self.apply_lora(out, flat) if self.apply_lora else out).view(*x.shape[:-1], start)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        """Look up token `ids` [...] in the packed weight, giving [..., hidden_size].

        A sharded embedding gives zeros for the ids that other ranks hold.
        """
        # Any further part is the padding of a quantized vocabulary.
        weight, vocab_size = self.weights[0], self._part_sizes[0]
        vocab_start = (
            layer.shard_indices.org_vocab_start_index if is_sharded_vocab_layer(layer) else None
        )
        out = ops.embedding(
            ids.reshape(-1), weight, vocab_size, self.in_features, self.dtype, vocab_start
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
    normed, residual = ops.add_rms_norm(_as_2d(x), _as_2d(x_residual), weight, epsilon)
    return normed.view(x.shape), residual.view(x.shape)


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
    """Return `query` and `key` [num_tokens, ...] with RoPE applied, in their own shapes.

    `positions` index the rows of `cos_sin_cache` [max_positions, rotary_dim].
    """
    positions = positions.flatten()
    query_heads, key_heads = (x.view(positions.shape[0], -1, head_size) for x in (query, key))
    rotated = ops.rotary(query_heads, key_heads, positions, cos_sin_cache, not is_neox)
    return rotated[0].view(query.shape), rotated[1].view(key.shape)


ir.ops.rotary_embedding.register_impl("piton", supports_args=_has_one_dtype)(rotary)


def _apply_rope(
    layer: Any,
    positions: Tensor,
    query: Tensor,
    key: Tensor | None = None,
    *others: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    if key is None or key.dtype != query.dtype or any(x is not None for x in others):
        return layer.forward_native(positions, query, key, *others)
    table = layer._match_cos_sin_cache_dtype(query)
    return rotary(positions, query, key, layer.head_size, table, layer.is_neox_style)


@deepseek_scaling_rope.DeepseekScalingRotaryEmbedding.register_oot
class DeepseekScalingRotaryEmbedding(deepseek_scaling_rope.DeepseekScalingRotaryEmbedding):
    """DeepSeek's YaRN RoPE on `ops.rotary`."""

    def forward_oot(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        return _apply_rope(self, positions, query, key, offsets)


@layernorm.LayerNorm.register_oot
class LayerNorm(layernorm.LayerNorm):
    """vLLM's layer norm on `ops.layer_norm`."""

    def forward_oot(self, x: Tensor) -> Tensor:
        return ops.layer_norm(_as_heads(x), self.weight, self.bias, self.eps).view(x.shape)


def _layer_norm(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    return ops.layer_norm(_as_heads(x), norm.weight, norm.bias, norm.eps).view(x.shape)


def replace_torch_linears(model: nn.Module, exclude: Container[nn.Module] = ()) -> None:
    """Replace each `nn.Linear` outside `exclude` with a `ReplicatedLinear`, so that it is packed.

    Call this before the weights load.
    """
    for path, parent in list(model.named_modules()):
        # `nn.MultiheadAttention` reads its projection's weight directly.
        for name, layer in (
            () if isinstance(parent, nn.MultiheadAttention) else list(parent.named_children())
        ):
            if type(layer) is nn.Linear and layer not in exclude:
                sizes = layer.in_features, layer.out_features, layer.bias is not None
                prefix = f"{path}.{name}".lstrip(".")
                setattr(parent, name, ReplicatedLinear(*sizes, prefix=prefix, return_bias=False))


def replace_torch_norms_and_gelus(model: nn.Module) -> None:
    """Run each `nn.LayerNorm` and `nn.GELU` on Piton's operators, by replacing its `forward`.

    vLLM has no way to replace torch's own layers, and torch's GELU is not exact on every device.
    """
    for layer in model.modules():
        if type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1:
            vars(layer)["forward"] = partial(_layer_norm, layer)
        elif type(layer) is nn.GELU:
            kind = "gelu_tanh" if layer.approximate == "tanh" else "gelu"
            vars(layer)["forward"] = partial(_activation, kind=kind)


def _gated_activation(x: Tensor, kind: str) -> Tensor:
    return ops.gated_activation(_as_2d(x), kind).view(*x.shape[:-1], -1)


def _activation(x: Tensor, kind: str) -> Tensor:
    return ops.activation(_as_2d(x), kind).view(x.shape)


@activation.SiluAndMul.register_oot
class SiluAndMul(activation.SiluAndMul):
    """SwiGLU on `ops.gated_activation`."""

    def forward_oot(self, x: Tensor) -> Tensor:
        return _gated_activation(x, "silu")


@activation.GeluAndMul.register_oot
class GeluAndMul(activation.GeluAndMul):
    """GeGLU, exact or with the tanh approximation, on `ops.gated_activation`."""

    def forward_oot(self, x: Tensor) -> Tensor:
        return _gated_activation(x, "gelu_tanh" if self.approximate == "tanh" else "gelu")


@activation.GELU.register_oot
class GELU(activation.GELU):
    """The exact GELU on `ops.activation`."""

    def forward_oot(self, x: Tensor) -> Tensor:
        return _activation(x, "gelu")


@activation.QuickGELU.register_oot
class QuickGELU(activation.QuickGELU):
    """GELU's sigmoid approximation on `ops.activation`."""

    def forward_oot(self, x: Tensor) -> Tensor:
        return _activation(x, "quick_gelu")


@activation.GELUTanh.register_oot
class GELUTanh(activation.GELUTanh):
    """GELU's tanh approximation on `ops.activation`."""

    def forward_oot(self, x: Tensor) -> Tensor:
        return _activation(x, "gelu_tanh")


@activation.NewGELU.register_oot
class NewGELU(activation.NewGELU):
    """GPT-2's `gelu_new`, which is the tanh approximation, on `ops.activation`."""

    def forward_oot(self, x: Tensor) -> Tensor:
        return _activation(x, "gelu_tanh")


@activation.ReLUSquaredActivation.register_oot
class ReLUSquaredActivation(activation.ReLUSquaredActivation):
    """The square of ReLU on `ops.activation`."""

    def forward_oot(self, x: Tensor) -> Tensor:
        return _activation(x, "relu2")


@LogitsProcessor.register_oot
class Logits(LogitsProcessor):
    """vLLM's `LogitsProcessor` for a packed `lm_head`, with TP and fine-grained TP.

    The logits are float32 whatever `head_dtype` says: bfloat16 would round them by up to 0.06.
    """

    # Maps the logits and their hidden states to the logits with LoRA added.
    apply_lora: Callable[[Tensor, Tensor], Tensor] | None = None

    def forward(
        self,
        lm_head: VocabParallelEmbedding,
        hidden_states: Tensor,
        embedding_bias: Tensor | None = None,
        skip_gather: bool = False,
    ) -> Tensor | None:
        """Map `hidden_states` [..., hidden_size] to logits [..., vocab_size], with any soft cap."""
        method = lm_head.quant_method
        if self.logits_as_input or not isinstance(method, PackedLinearMethod):
            return super().forward(lm_head, hidden_states, embedding_bias, skip_gather)
        layer_tp = vars(lm_head).get("lm_head_tp") or UNSHARDED
        if layer_tp.tp_size * lm_head.num_embeddings_per_partition != lm_head.num_embeddings_padded:
            raise StartupError(TIED_LM_HEAD_MISMATCH)
        flat = apply_reshards(layer_tp.before, _as_2d(hidden_states))
        logits = apply_reshards(
            layer_tp.after, method.apply(lm_head, flat, embedding_bias, torch.float32)
        )
        logits = logits[:, : self.org_vocab_size]
        if self.apply_lora:
            logits = self.apply_lora(logits, _as_2d(hidden_states))
        logits = logits.view(*hidden_states.shape[:-1], -1)
        if self.soft_cap is not None:
            logits = _activation(logits / self.soft_cap, "tanh") * self.soft_cap
        return logits if self.scale == 1 else logits * self.scale
