"""Multi-head latent attention (MLA), as in DeepSeek V2 and V3: the backends and the layer.

MLA prefill and MLA decode both go through `PitonMLAAttention` to one operator, `ops.mla_attention`.
Decode takes the absorbed form, which attends to the compressed KV cache as it is. A long prefill
chunk takes the expanded form, which projects the KV cache to keys and values. The operator chooses
for each request. Its reference is in `ops/mla.py`, the CPU kernel in
`csrc/kernels/mla_attention.cpp`, and the Ascend kernel in `devices/ascend/mla.py`.
"""

from typing import Any

import torch
from torch import Tensor, nn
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
from vllm_piton.plugin.attention.backend import PitonAttentionBackend, record_attention_inputs
from vllm_piton.plugin.attention.kv_layer import KVCacheLayer, MLALayerSpec


class PitonMLAImpl(KVCacheLayer, AttentionImplBase[Any]):
    """The `impl` of vLLM's `MLAAttention`. It holds the KV cache for `PitonMLAAttention`."""

    is_sparse = False

    def __init__(self, kv_lora_rank: int, qk_rope_head_dim: int, **args: Any) -> None:
        lacks_rope = not (qk_rope_head_dim or self.is_sparse)
        if args["sliding_window"] or args["kv_sharing_target_layer_name"] or lacks_rope:
            raise StartupError(
                "Piton does not support MLA with a sliding window, with a shared KV cache or "
                "without a RoPE part (qk_rope_head_dim 0) yet. Choose another model."
            )
        self.kv_cache_dtype = args["kv_cache_dtype"]
        self.spec = MLALayerSpec(
            kv_cache_dtype=self.kv_cache_dtype,
            kv_lora_rank=kv_lora_rank,
            qk_rope_head_dim=qk_rope_head_dim,
        )


class PitonMLABackend(PitonAttentionBackend):
    """The backend that the platform gives vLLM for dense MLA layers."""

    @staticmethod
    def get_impl_cls() -> Any:
        return PitonMLAImpl

    @classmethod
    def is_mla(cls) -> bool:
        return True


class _PitonDSAImpl(PitonMLAImpl):
    is_sparse = True


class PitonDSABackend(PitonMLABackend):
    """The backend for sparse MLA layers, which loading then replaces with `PitonDSAAttention`."""

    @staticmethod
    def get_impl_cls() -> Any:
        return _PitonDSAImpl

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class NoMLAPrefillBackend:
    """A stub for the prefill backend that vLLM's MLA layer requires, and Piton never calls."""

    def __init__(self, **_: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        """Return the name that vLLM logs."""
        return "Piton's"


def packed_by_head(stack: Tensor, device: Device) -> ops.PackedWeight:
    """Pack a copy of `stack` [num_heads, N, K], which has one GEMM weight for each head."""
    contiguous = stack.clone(memory_format=torch.contiguous_format)
    return device.weights.pack(contiguous, WeightUsage(stack.dtype, WeightRole.PER_HEAD))


def _pack_kv_b(
    heads: Tensor, nope_dim: int, device: Device
) -> tuple[ops.PackedWeight, ops.PackedWeight, ops.PackedWeight]:
    """Pack W_UK transposed for the absorbed form, W_UK for the expanded form, and W_UV for both."""
    keys, values = heads[:, :nope_dim], heads[:, nope_dim:]
    w_uk_t, w_uk, w_uv = (packed_by_head(x, device) for x in (keys.mT, keys, values))
    return w_uk_t, w_uk, w_uv


class PitonMLAAttention(nn.Module):
    """Computes MLA prefill and decode in place of an `MLAAttention` layer.

    The replaced `layer` stays in the forward context, where it describes the KV cache to vLLM.
    `kv_b_weight` is the weight of its `kv_b_proj`. Under DCP, the TP ranks in `dcp_tp_peers` send
    their queries to this rank's KV shard, so their heads' weights are gathered and packed too.
    """

    def __init__(
        self, layer: MLAAttention, kv_b_weight: Tensor, device: Device, dcp_tp_peers: Peers
    ) -> None:
        super().__init__()
        assert isinstance(layer.impl, PitonMLAImpl)
        self._name, self._impl, self._scale = layer.layer_name, layer.impl, float(layer.scale)
        self._kv_lora_rank = layer.kv_lora_rank
        self._nope_dim = layer.qk_nope_head_dim
        self._v_head_dim = layer.v_head_dim
        sizes = self._kv_lora_rank, self._nope_dim, self._v_head_dim
        local = kv_b_weight.unflatten(0, (layer.num_heads, -1))
        head_sets = [local]
        if dcp_tp_peers:
            head_sets.append(torch.cat(dcp_tp_peers.all_gather_object(local)))
        self._by_num_heads = {len(x): _pack_kv_b(x, self._nope_dim, device) for x in head_sets}
        self.weights = [stack for stacks in self._by_num_heads.values() for stack in stacks]
        # The keys' bias is dropped: it shifts all of a query's scores equally.
        bias = layer.kv_b_proj.bias
        self._value_bias = None
        if bias is not None:
            self._value_bias = (
                bias.view(layer.num_heads, -1)[:, self._nope_dim :].flatten().to(kv_b_weight.dtype)
            )
        # The two forms round differently, so batch invariance needs the absorbed form throughout.
        self._expand_from = 0 if device.batch_invariant else ops.mla_expand_threshold(*sizes)

    def forward(self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, *_: Any, **__: Any) -> Tensor:
        """Cache the step's KV, and return the output [num_tokens, num_heads * v_head_dim].

        `q` is [num_tokens, num_heads, qk_nope_head_dim + qk_rope_head_dim], `kv_c_normed` is
        [num_tokens, kv_lora_rank], and `k_pe` is [num_tokens, 1, qk_rope_head_dim].
        """
        out = q.new_empty((*q.shape[:2], self._v_head_dim))
        # The profile run and the start-up probe come before the KV cache is allocated.
        if self._impl.cache is None:
            record_attention_inputs(q, kv_c_normed, k_pe)
            return out.zero_().flatten(1)
        by_layer: Any = get_forward_context().attn_metadata
        new_kv = kv_c_normed.unsqueeze(1), k_pe
        self._impl.write_and_attend(self._attend, by_layer[self._name], out, q, new_kv)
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
        queries = query[..., : self._nope_dim], query[..., self._nope_dim :]
        options = self._kv_lora_rank, self._scale, self._expand_from, causal
        weights = self._by_num_heads[query.shape[1]]
        ops.mla_attention(out, log_sum_exp, *(*queries, *cache, *lookup, *weights, *options))


class LinearByHead(ColumnParallelLinear):
    """A block-diagonal linear layer: each group of `in_features` inputs has its own matrix.

    The checkpoint stacks the matrices as [num_groups * out_features, in_features].
    """

    def __init__(self, in_features: int, num_groups: int, out_features: int, prefix: str) -> None:
        super().__init__(in_features, num_groups * out_features, bias=False, prefix=prefix)
        self._out_features = out_features
        self.weights: list[ops.PackedWeight] = []

    def pack(self, matrix: Tensor, device: Device) -> None:
        """Pack this TP rank's loaded weight for the device. Call this before `forward`."""
        self.weights = [packed_by_head(matrix.unflatten(0, (-1, self._out_features)), device)]

    def forward(self, x: Tensor) -> Tensor:
        """Map [num_tokens, num_groups * in_features] to [num_tokens, num_groups * out_features]."""
        groups = x.unflatten(1, (-1, self.input_size))
        return ops.linear_by_head(groups, self.weights[0], self._out_features).flatten(1)
