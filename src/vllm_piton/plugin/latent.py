"""Multi-head latent attention: the back end of vLLM's layer, and the layer's stand-in."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backend import AttentionImplBase

from vllm_piton import ops
from vllm_piton.cache.pages import PageShape
from vllm_piton.devices.device import Device, Role, Usage
from vllm_piton.errors import StartupError
from vllm_piton.plugin.attention import CacheUser, PitonAttentionBackend


class LatentCacheUser(CacheUser, AttentionImplBase[Any]):
    def __init__(self, kv_lora_rank: int, qk_rope_head_dim: int, **layer: Any) -> None:
        if layer["sliding_window"] or layer["kv_sharing_target_layer_name"] or not qk_rope_head_dim:
            raise StartupError(
                "Piton does not support latent attention with a window, with a shared cache or "
                "without a rotary part yet. Choose another model."
            )
        self.kv_cache_dtype = layer["kv_cache_dtype"]
        self._widths = kv_lora_rank, qk_rope_head_dim

    def page_shape(self, spec: Any, dtype: torch.dtype) -> PageShape:
        return PageShape(spec.block_size, 1, *self._widths, dtype, True, self.scaled_by)


class PitonLatentBackend(PitonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return LatentCacheUser

    @classmethod
    def is_mla(cls) -> bool:
        return True


class NoPrefillBackend:
    """vLLM's layer makes one, but `ops.latent_attention` prefills too."""

    def __init__(self, **_: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "Piton's"


class LatentAttention(nn.Module):
    """Takes the place of an MLAAttention in the model. That stays on to describe the cache."""

    def __init__(self, layer: MLAAttention, expansion: Tensor, device: Device) -> None:
        """`expansion` is the matrix of the layer's kv_b_proj."""
        super().__init__()
        assert isinstance(layer.impl, LatentCacheUser)
        self._name, self._user, self._scale = layer.layer_name, layer.impl, float(layer.scale)
        self._latent, self._plain, self._value = (
            layer.kv_lora_rank,
            layer.qk_nope_head_dim,
            layer.v_head_dim,
        )
        sizes = self._plain, self._value
        keys, values = expansion.unflatten(0, (layer.num_heads, -1)).split(sizes, dim=1)
        usage = Usage(expansion.dtype, Role.HEADS)
        self.weights = [
            device.pack_weight(stack.clone(memory_format=torch.contiguous_format), usage)
            for stack in (keys.transpose(1, 2), keys, values)
        ]
        # A bias on the keys shifts all of a query's scores alike.
        bias = layer.kv_b_proj.bias
        self._value_bias = None
        if bias is not None:
            self._value_bias = (
                bias.view(layer.num_heads, -1)[:, self._plain :].flatten().to(expansion.dtype)
            )
        self._expand_from = (
            0 if envs.VLLM_BATCH_INVARIANT else ops.cheaper_expanded_from(self._latent, *sizes)
        )

    def forward(self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, *_: Any, **__: Any) -> Tensor:
        out = q.new_empty((*q.shape[:2], self._value))
        # A step is measured before there is a cache.
        if (cache := self._user.cache) is None:
            return out.zero_().flatten(1)
        inputs: Any = get_forward_context().attn_metadata
        slots, query_starts, seq_lens, block_table = inputs[self._name]
        absorb, key_up, value_up = self.weights
        ops.write_cache(kv_c_normed.unsqueeze(1), k_pe, *cache, slots)
        ops.latent_attention(
            out,
            q[..., : self._plain],
            q[..., self._plain :],
            *cache,
            query_starts,
            seq_lens,
            block_table,
            absorb,
            key_up,
            value_up,
            self._latent,
            self._scale,
            self._expand_from,
        )
        return out.flatten(1) if self._value_bias is None else out.flatten(1) + self._value_bias
