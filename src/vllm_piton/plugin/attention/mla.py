"""Multi-head latent attention: the back end of vLLM's layer, and the layer's stand-in."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.v1.attention.backend import AttentionImplBase

from vllm_piton import ops
from vllm_piton.batch.inputs import PagedLookup
from vllm_piton.devices.interface.device import Device
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.spec import LayerKVCache
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.attention.backend import (
    PitonAttentionBackend,
    record_attention_inputs,
)
from vllm_piton.plugin.attention.kv_layer import KVCacheLayer, MLALayerSpec


class PitonMLAImpl(KVCacheLayer, AttentionImplBase[Any]):
    def __init__(self, kv_lora_rank: int, qk_rope_head_dim: int, **layer: Any) -> None:
        if layer["sliding_window"] or layer["kv_sharing_target_layer_name"] or not qk_rope_head_dim:
            raise StartupError(
                "Piton does not support latent attention with a window, with a shared cache or "
                "without a rotary part yet. Choose another model."
            )
        self.kv_cache_dtype = layer["kv_cache_dtype"]
        self.spec = MLALayerSpec(
            kv_cache_dtype=self.kv_cache_dtype,
            kv_lora_rank=kv_lora_rank,
            qk_rope_head_dim=qk_rope_head_dim,
        )


class PitonMLABackend(PitonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return PitonMLAImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True


class _SparseCacheUser(PitonMLAImpl):
    is_sparse = True


class PitonDSABackend(PitonMLABackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return _SparseCacheUser

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class NoMLAPrefillBackend:
    """vLLM's layer makes one, but `ops.latent_attention` prefills too."""

    def __init__(self, **_: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "Piton's"


def packed_by_head(stack: Tensor, device: Device) -> ops.PackedWeight:
    own = stack.clone(memory_format=torch.contiguous_format)
    return device.weights.pack(own, WeightUsage(stack.dtype, WeightRole.PER_HEAD))


def _packed(
    heads: Tensor, plain: int, device: Device
) -> tuple[ops.PackedWeight, ops.PackedWeight, ops.PackedWeight]:
    keys, values = heads[:, :plain], heads[:, plain:]
    absorb, key_up, value_up = (packed_by_head(x, device) for x in (keys.mT, keys, values))
    return absorb, key_up, value_up


class PitonMLAAttention(nn.Module):
    """Takes the place of an MLAAttention in the model. That stays on to describe the cache."""

    def __init__(
        self, layer: MLAAttention, expansion: Tensor, device: Device, sharers: Peers
    ) -> None:
        """`expansion` is the matrix of the layer's kv_b_proj.

        `sharers` send their queries to this rank's part of the cache, so it needs their heads too.
        """
        super().__init__()
        assert isinstance(layer.impl, PitonMLAImpl)
        self._name, self._user, self._scale = layer.layer_name, layer.impl, float(layer.scale)
        self._latent = layer.kv_lora_rank
        self._plain = layer.qk_nope_head_dim
        self._value = layer.v_head_dim
        sizes = self._plain, self._value
        own = expansion.unflatten(0, (layer.num_heads, -1))
        heads = [own, torch.cat(sharers.all_gather_object(own))] if sharers else [own]
        self._by_heads = {len(each): _packed(each, self._plain, device) for each in heads}
        self.weights = [stack for stacks in self._by_heads.values() for stack in stacks]
        # A bias on the keys shifts all of a query's scores alike.
        bias = layer.kv_b_proj.bias
        self._value_bias = None
        if bias is not None:
            self._value_bias = (
                bias.view(layer.num_heads, -1)[:, self._plain :].flatten().to(expansion.dtype)
            )
        self._expand_from = (
            0 if envs.VLLM_BATCH_INVARIANT else ops.mla_expand_threshold(self._latent, *sizes)
        )

    def forward(self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, *_: Any, **__: Any) -> Tensor:
        out = q.new_empty((*q.shape[:2], self._value))
        # A step is measured before there is a cache.
        if self._user.cache is None:
            record_attention_inputs(q, kv_c_normed, k_pe)
            return out.zero_().flatten(1)
        inputs: Any = get_forward_context().attn_metadata
        self._user.write_and_attend(
            self._attend, inputs[self._name], out, q, (kv_c_normed.unsqueeze(1), k_pe)
        )
        return out.flatten(1) if self._value_bias is None else out.flatten(1) + self._value_bias

    def _attend(
        self,
        out: Tensor,
        log_sum_exp: Tensor | None,
        query: Tensor,
        cache: LayerKVCache,
        lookup: PagedLookup,
        causal: bool,
    ) -> None:
        queries = query[..., : self._plain], query[..., self._plain :]
        options = self._latent, self._scale, self._expand_from, causal
        stacks = self._by_heads[query.shape[1]]
        ops.mla_attention(out, log_sum_exp, *(*queries, *cache, *lookup, *stacks, *options))


class LinearByHead(ColumnParallelLinear):
    """Each group of its inputs has a matrix of its own. They lie one below the other."""

    def __init__(self, in_features: int, groups: int, out_features: int, prefix: str) -> None:
        super().__init__(in_features, groups * out_features, bias=False, prefix=prefix)
        self._width = out_features
        self.weights: list[ops.PackedWeight] = []

    def pack(self, matrix: Tensor, device: Device) -> None:
        self.weights = [packed_by_head(matrix.unflatten(0, (-1, self._width)), device)]

    def forward(self, x: Tensor) -> Tensor:
        groups = x.unflatten(1, (-1, self.input_size))
        return ops.linear_by_head(groups, self.weights[0], self._width).flatten(1)
