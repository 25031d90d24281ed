"""DeepSeek sparse attention (DSA), as in DeepSeek V3.2 and GLM's DSA models.

The lightning indexer selects the top-k cached tokens for each query, and MLA attends to those only.
"""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig

from vllm_piton import ops
from vllm_piton.attention_metadata.dsa import DSALookup, DSAMetadata
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.parallel.group import Group
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.attention.custom_caches import DSACache
from vllm_piton.plugin.attention.kv_layer import DSALayerSpec
from vllm_piton.plugin.attention.mla import packed_by_head
from vllm_piton.plugin.config.kv_cache_dtype import FP8_KV_CACHE, INT8_KV_CACHE
from vllm_piton.plugin.config.parallel import cp_interleave_size
from vllm_piton.plugin.layers.finegrained_tp import mark_token_sharded
from vllm_piton.plugin.layers.step_context import forward_pass_scratch
from vllm_piton.settings import parse_settings

# The key of the latest indexer's result in `forward_pass_scratch`.
_TOPK_INDICES = "topk indices"


def indexer_cache_dtype(config: VllmConfig) -> str:
    """Translate `attention_config.indexer_kv_dtype` to a value of `--kv-cache-dtype`."""
    requested = config.attention_config.indexer_kv_dtype
    cache_dtype = config.cache_config.cache_dtype
    # Where the KV cache is not FP8, the device may have none.
    fp8 = FP8_KV_CACHE if cache_dtype == FP8_KV_CACHE else INT8_KV_CACHE
    return {"auto": cache_dtype, "int8": INT8_KV_CACHE, "fp8": fp8}.get(requested, "auto")


def apply_rope(x: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """Return one tensor `x` [num_tokens, num_heads, head_size] with RoPE applied."""
    return ops.rotary(x, x[:, :1], positions, cos_sin, interleaved)[0]


def select_topk(
    k_cache: DSACache, query: Tensor, weights: Tensor, lookup: DSALookup, top_k: int
) -> Tensor:
    """Return the indices [num_tokens, top_k] of the entries that an indexer scores highest.

    `query` is [num_tokens, num_heads, head_size], and `weights` is [num_tokens, num_heads]. A token
    that sees fewer than `top_k` entries is padded with -1.
    """
    cache = k_cache.cache
    assert cache
    return ops.indexer_topk(query, weights, cache.keys, cache.token_scales, *lookup, top_k)


def share_topk(topk_indices: Tensor) -> None:
    """Make the next `PitonDSAAttention` layers of this forward pass attend to `topk_indices`."""
    forward_pass_scratch()[_TOPK_INDICES] = topk_indices


def attend(
    kv_cache: DSACache,
    query: Tensor,
    lookup: DSALookup,
    scale: float,
    *,
    q_pe: Tensor | None = None,
    topk_indices: Tensor | None = None,
    sinks: Tensor | None = None,
    shard: KVShard = KVShard(),  # noqa: B008  # A KVShard is a tuple.
    into: tuple[Tensor, Tensor | None] | None = None,
) -> Tensor:
    """Attend from `query` [num_tokens, num_heads, head_size] to a DSA cache, with the same shape.

    A token sees its `topk_indices`, or else the cache's sliding window, or else all its entries.
    `into` holds the buffers for the output and for its log-sum-exp, where outputs will be merged.
    """
    assert kv_cache.cache
    into = into or (query.new_empty(query.shape), None)
    entries = *kv_cache.cache.dsa_args, *lookup, topk_indices, kv_cache.spec.sliding_window, *shard
    arguments: Any = query, q_pe, *entries, scale, sinks
    ops.dsa_attention(into[0], into[1], *arguments)
    return into[0]


class Indexer(nn.Module):
    """Replaces vLLM's lightning indexer `stock`, and takes over its projections and K cache."""

    def __init__(self, stock: Any, config: VllmConfig, ranks: Ranks, dsa_cp_group: Group) -> None:
        super().__init__()
        self.wq_b, self.k_norm = stock.wq_b, stock.k_norm
        self.projections = nn.ModuleList([stock.wk, stock.weights_proj])
        mark_token_sharded(dsa_cp_group, self.wq_b)
        self._num_heads, self._head_size = stock.n_head, stock.head_dim
        self._top_k = stock.topk_tokens
        spec = DSALayerSpec(
            kv_cache_dtype=indexer_cache_dtype(config),
            head_size=self._head_size,
            dcp_size=ranks.dcp_group.size,
            allows_dsa_cp=True,
        )
        self._k_cache = DSACache(config, stock.k_cache.prefix, spec)

    def forward(self, x: Tensor, q_c: Tensor, positions: Tensor, rotary: Any) -> None:
        """Cache the step's keys, and select each token's top-k for this and any following layers.

        `x` is the hidden states, and `q_c` is MLA's compressed query [num_tokens, q_lora_rank].
        vLLM's wrapper discards the result, so it is passed on in `forward_pass_scratch`.
        """
        if not self._k_cache.cache:
            return
        rope = rotary.cos_sin_cache.to(x.dtype), not rotary.is_neox_style
        projected = [projection(x)[0] for projection in self.projections]
        key = self.k_norm(projected[0][:, : self._head_size])
        key = apply_rope(key.unsqueeze(1), positions, *rope)
        metadata, dsa_cp = self._k_cache.write_kv(key.flatten(1)), self._k_cache.spec.dsa_cp_group

        query = self.wq_b(dsa_cp.local_tokens(q_c))[0].unflatten(1, (self._num_heads, -1))
        query_positions = metadata.dsa_cp_positions if dsa_cp.size > 1 else positions
        query = apply_rope(query, query_positions, *rope)
        # The published model scales the scores by positive constants, which cannot change a top-k.
        weights = dsa_cp.local_tokens(projected[-1][:, -self._num_heads :])
        share_topk(select_topk(self._k_cache, query, weights, metadata.dsa_cp_lookup, self._top_k))


class PitonDSAAttention(nn.Module):
    """Replaces a sparse `MLAAttention` layer, and attends to the indexer's top-k tokens.

    Each query has its own set of keys, so prefill uses the absorbed form of MLA, as decode does.
    """

    def __init__(
        self, layer: Any, kv_b_weight: Tensor, config: VllmConfig, device: Device, ranks: Ranks
    ) -> None:
        super().__init__()
        self._nope_dim, self._v_head_dim = layer.qk_nope_head_dim, layer.v_head_dim
        self._scale, self._dcp_group = float(layer.scale), ranks.dcp_group
        self._shard = KVShard(
            ranks.dcp_group.rank, ranks.dcp_group.size, cp_interleave_size(config)
        )
        self._dcp_spans_pcp = min(ranks.pcp_group.size, ranks.dcp_group.size) > 1
        heads = kv_b_weight.unflatten(0, (layer.num_heads, -1))
        w_uk_t, w_uv = heads[:, : self._nope_dim].mT, heads[:, self._nope_dim :]
        self.weights = [packed_by_head(stack, device) for stack in (w_uk_t, w_uv)]
        spec = DSALayerSpec(
            kv_cache_dtype=layer.kv_cache_dtype,
            head_size=layer.kv_lora_rank,
            head_size_v=layer.qk_rope_head_dim,
            is_replicated=False,
            allows_dsa_cp=True,
        )
        self._kv_cache = DSACache(config, layer.layer_name, spec)

    @property
    def impl(self) -> "PitonDSAAttention":
        """This module. vLLM's MLA wrapper calls `record_logical_topk_ready` on the layer's impl."""
        return self

    def record_logical_topk_ready(self) -> None:
        """Do nothing: the indexer and the attention run in order, with no event between them."""

    def forward(
        self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor | None, *_: Any, **__: Any
    ) -> Tensor:
        """Cache the step's KV, and return the output [num_tokens, num_heads * v_head_dim].

        The arguments have the same shapes as in `PitonMLAAttention.forward`. `k_pe` is None in a
        model without RoPE.
        """
        (w_uk_t, w_uv), kv_lora_rank = self.weights, self._kv_cache.spec.head_size
        latent = ops.linear_by_head(q[..., : self._nope_dim], w_uk_t, kv_lora_rank)
        # The profile run comes before the KV cache is allocated.
        if self._kv_cache.cache:
            q_pe = None
            if k_pe is not None:
                q_pe, k_pe = q[..., self._nope_dim :], k_pe.flatten(1)
            metadata = self._kv_cache.write_kv(kv_c_normed, k_pe)
            run = self._attend_with_dcp if self._shard.size > 1 else self._attend
            latent = run(latent, q_pe, metadata, forward_pass_scratch()[_TOPK_INDICES])
        return ops.linear_by_head(latent, w_uv, self._v_head_dim).flatten(1)

    def _attend(
        self, query: Tensor, q_pe: Tensor | None, metadata: DSAMetadata, topk: Tensor
    ) -> Tensor:
        """With DSA-CP, an all-to-all first gives each TP rank all heads of its own tokens."""
        dsa_cp, kv_lora_rank = self._kv_cache.spec.dsa_cp_group, query.shape[2]

        def with_all_heads(x: Tensor) -> Tensor:
            return dsa_cp.to_token_shards(x.flatten(1)).unflatten(1, (-1, x.shape[2]))

        if dsa_cp.size > 1:
            query, q_pe = with_all_heads(query), None if q_pe is None else with_all_heads(q_pe)
        lookup = metadata.dsa_cp_lookup
        out = attend(self._kv_cache, query, lookup, self._scale, q_pe=q_pe, topk_indices=topk)
        return dsa_cp.to_column_shards(out.flatten(1)).unflatten(1, (-1, kv_lora_rank))

    def _attend_with_dcp(
        self, query: Tensor, q_pe: Tensor | None, metadata: DSAMetadata, topk: Tensor
    ) -> Tensor:
        """Send the queries to all DCP ranks, attend to each rank's shard, and merge the outputs.

        The indexer's K cache is replicated, so all DCP ranks have selected the same tokens.
        """
        topk, lookup = self._kv_cache.spec.dsa_cp_group.all_gather_tokens(topk), metadata.lookup
        if self._dcp_spans_pcp:
            topk, lookup = metadata.pcp_group.all_gather_tokens(topk), metadata.gathered_lookup
        size, name = self._dcp_group.size, self._dcp_group.name

        def gathered(x: Tensor) -> Tensor:
            return ops.all_gather(x.flatten(1), size, name).view(topk.shape[0], -1, x.shape[2])

        all_queries, all_q_pe = gathered(query), None if q_pe is None else gathered(q_pe)
        partials = (
            all_queries.new_empty(all_queries.shape),
            all_queries.new_empty(all_queries.shape[:2], dtype=torch.float32),
        )
        options: dict[str, Any] = {"q_pe": all_q_pe, "topk_indices": topk, "shard": self._shard}
        attend(self._kv_cache, all_queries, lookup, self._scale, into=partials, **options)
        outputs, lses = (ops.all_to_all(x.view(query.shape[0], size, -1), name) for x in partials)
        out = query.new_empty(query.shape)
        ops.merge_attention(out, None, outputs.unflatten(2, query.shape[1:]), lses)
        return out


def dsa_cp_group_of(config: VllmConfig, ranks: Ranks) -> Group:
    """Return the ranks that split DSA's query tokens: the TP group with `enable_dsa_cp`."""
    return ranks.tp_group if parse_settings(config.additional_config).enable_dsa_cp else Group()


def replace_indexers(model: nn.Module, config: VllmConfig, ranks: Ranks) -> None:
    """Replace vLLM's DSA indexers with Piton's.

    Call this before `process_weights_after_loading`, which would fuse the indexers' projections.
    """
    wrappers: list[Any] = [
        module
        for module in model.modules()
        if isinstance(getattr(module, "mla_attn", None), PitonDSAAttention)
    ]
    if wrappers and (wrappers[0].skip_topk or not wrappers[0].indexer):
        raise StartupError(
            f"This pipeline stage begins at {wrappers[0].prefix}, which reuses the top-k indices "
            "of an earlier layer's indexer. Set VLLM_PP_LAYER_PARTITION so that each stage begins "
            "at a layer with an indexer."
        )
    dsa_cp_group = dsa_cp_group_of(config, ranks)
    for wrapper in (wrapper for wrapper in wrappers if wrapper.indexer):
        wrapper.indexer = Indexer(wrapper.indexer, config, ranks, dsa_cp_group)
    # The indexers of Piton's own models name the projections that DSA-CP affects.
    for module in model.modules():
        mark_token_sharded(dsa_cp_group, *getattr(module, "dsa_cp_projections", ()))


def separate_indexer_projections(model: nn.Module) -> None:
    """Give each indexer's `weights_proj` its own memory, so its format can differ from `wk`'s."""
    for indexer in model.modules():
        if hasattr(indexer, "wk_weights_proj") and hasattr(indexer, "weights_proj"):
            weight = indexer.get_parameter("weights_proj.weight")
            weight.data = weight.new_empty(weight.shape)
