"""Sparse attention: an indexer chooses each row's keys, and latent attention reads only those."""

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
from vllm_piton.plugin.attention.backend import INT8_KV_CACHE
from vllm_piton.plugin.attention.custom_caches import DSACache
from vllm_piton.plugin.attention.mla import packed_by_head
from vllm_piton.plugin.config.parallel import cp_interleave_size
from vllm_piton.plugin.layers.finegrained_tp import mark_token_sharded
from vllm_piton.plugin.layers.step_context import forward_pass_scratch
from vllm_piton.settings import parse_settings

_CHOSEN = "chosen keys"


def index_cache_dtype(config: VllmConfig) -> str:
    asked = config.attention_config.indexer_kv_dtype
    return {"auto": config.cache_config.cache_dtype, "int8": INT8_KV_CACHE}.get(asked, "auto")


def turned(x: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """`ops.rotary` for one tensor."""
    return ops.rotary(x, x[:, :1], positions, cos_sin, interleaved)[0]


def choose(keys: DSACache, query: Tensor, weights: Tensor, looks: DSALookup, top_k: int) -> Tensor:
    assert keys.cache
    return ops.indexer_topk(query, weights, keys.cache.keys, keys.cache.token_scales, *looks, top_k)


def attend(
    entries: DSACache,
    query: Tensor,
    looks: DSALookup,
    scale: float,
    *,
    rotary_query: Tensor | None = None,
    chosen: Tensor | None = None,
    sinks: Tensor | None = None,
    shard: KVShard = KVShard(),  # noqa: B008  # It is a tuple.
    into: tuple[Tensor, Tensor | None] | None = None,
) -> Tensor:
    """`into` takes the result and its log-sum-exp."""
    assert entries.cache
    into = into or (query.new_empty(query.shape), None)
    where = *entries.cache.dsa_args, *looks, chosen, entries.window, *shard
    given: Any = query, rotary_query, *where, scale, sinks
    ops.dsa_attention(into[0], into[1], *given)
    return into[0]


class Indexer(nn.Module):
    """Takes the place of vLLM's, with its layers. Later layers may use its choice too."""

    def __init__(self, stock: Any, config: VllmConfig, ranks: Ranks, lookers: Group) -> None:
        super().__init__()
        self.wq_b, self.k_norm = stock.wq_b, stock.k_norm
        self.projections = nn.ModuleList([stock.wk, stock.weights_proj])
        mark_token_sharded(lookers, self.wq_b)
        self._heads, self._width, self._top_k = stock.n_head, stock.head_dim, stock.topk_tokens
        self._keys = DSACache(
            stock.k_cache.prefix,
            (self._width, 0),
            index_cache_dtype(config),
            shards=ranks.dcp_group.size,
            lookers=lookers,
        ).enlisted(config)

    def forward(self, x: Tensor, compressed_query: Tensor, positions: Tensor, rotary: Any) -> None:
        if not self._keys.cache:
            return
        rotation = rotary.cos_sin_cache.to(x.dtype), not rotary.is_neox_style
        projected = [each(x)[0] for each in self.projections]
        key = self.k_norm(projected[0][:, : self._width])
        key = turned(key.unsqueeze(1), positions, *rotation)
        inputs, lookers = self._keys.store(key.flatten(1)), self._keys.lookers

        query = self.wq_b(lookers.local_tokens(compressed_query))[0].unflatten(1, (self._heads, -1))
        query = turned(query, inputs.own_positions if lookers.size > 1 else positions, *rotation)
        # The published scales on the scores are positive, and so change no choice.
        weights = lookers.local_tokens(projected[-1][:, -self._heads :])
        forward_pass_scratch()[_CHOSEN] = choose(
            self._keys, query, weights, inputs.own_looks, self._top_k
        )


class PitonDSAAttention(nn.Module):
    """Takes the place of an MLAAttention. It is always absorbed, as each row has its own keys."""

    def __init__(
        self, layer: Any, expansion: Tensor, config: VllmConfig, device: Device, ranks: Ranks
    ) -> None:
        super().__init__()
        self._plain, self._value = layer.qk_nope_head_dim, layer.v_head_dim
        self._scale, self._sharers = float(layer.scale), ranks.dcp_group
        self._shard = KVShard(
            ranks.dcp_group.rank, ranks.dcp_group.size, cp_interleave_size(config)
        )
        self._gathers_rows = min(ranks.pcp_group.size, ranks.dcp_group.size) > 1
        heads = expansion.unflatten(0, (layer.num_heads, -1))
        stacks = heads[:, : self._plain].mT, heads[:, self._plain :]
        self.weights = [packed_by_head(stack, device) for stack in stacks]
        self._entries = DSACache(
            layer.layer_name,
            (layer.kv_lora_rank, layer.qk_rope_head_dim),
            layer.kv_cache_dtype,
            is_whole=False,
            lookers=lookers_of(config, ranks),
        ).enlisted(config)

    @property
    def impl(self) -> "PitonDSAAttention":
        return self

    def record_logical_topk_ready(self) -> None:
        """vLLM's wrapper calls this."""

    def forward(self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, *_: Any, **__: Any) -> Tensor:
        (absorb, value_up), latent = self.weights, self._entries.widths[0]
        query = ops.linear_by_head(q[..., : self._plain], absorb, latent)
        # A step is measured before there is a cache.
        if self._entries.cache:
            inputs = self._entries.store(kv_c_normed, k_pe.flatten(1))
            mix = self._in_shards if self._shard.size > 1 else self._whole
            query = mix(query, q[..., self._plain :], inputs, forward_pass_scratch()[_CHOSEN])
        return ops.linear_by_head(query, value_up, self._value).flatten(1)

    def _whole(self, query: Tensor, rotary: Tensor, inputs: DSAMetadata, chosen: Tensor) -> Tensor:
        """Ranks that share out the looking take all heads of their own rows."""
        lookers, width = self._entries.lookers, query.shape[2]
        if lookers.size > 1:
            query, rotary = (
                lookers.to_token_shards(x.flatten(1)).unflatten(1, (-1, x.shape[2]))
                for x in (query, rotary)
            )
        out = attend(
            self._entries, query, inputs.own_looks, self._scale, rotary_query=rotary, chosen=chosen
        )
        return lookers.to_column_shards(out.flatten(1)).unflatten(1, (-1, width))

    def _in_shards(
        self, query: Tensor, rotary: Tensor, inputs: DSAMetadata, chosen: Tensor
    ) -> Tensor:
        """Every rank has made the same choice. The queries go to where those keys lie."""
        chosen, looks = self._entries.lookers.all_gather_tokens(chosen), inputs.looks
        if self._gathers_rows:
            chosen, looks = inputs.ranks.all_gather_tokens(chosen), inputs.all_looks
        size, name = self._sharers.size, self._sharers.name
        asked, asked_rotary = (
            ops.all_gather(x.flatten(1), size, name).view(chosen.shape[0], -1, x.shape[2])
            for x in (query, rotary)
        )
        answers = (
            asked.new_empty(asked.shape),
            asked.new_empty(asked.shape[:2], dtype=torch.float32),
        )
        given: dict[str, Any] = {
            "rotary_query": asked_rotary,
            "chosen": chosen,
            "shard": self._shard,
        }
        attend(self._entries, asked, looks, self._scale, into=answers, **given)
        parts, sums = (ops.all_to_all(x.view(query.shape[0], size, -1), name) for x in answers)
        out = query.new_empty(query.shape)
        ops.merge_attention(out, None, parts.unflatten(2, query.shape[1:]), sums)
        return out


def lookers_of(config: VllmConfig, ranks: Ranks) -> Group:
    return ranks.tp_group if parse_settings(config.additional_config).enable_dsa_cp else Group()


def replace_indexers(model: nn.Module, config: VllmConfig, ranks: Ranks) -> None:
    """Before vLLM would join their projections."""
    wrappers: list[Any] = [
        x for x in model.modules() if isinstance(getattr(x, "mla_attn", None), PitonDSAAttention)
    ]
    if wrappers and (wrappers[0].skip_topk or not wrappers[0].indexer):
        raise StartupError(
            f"This stage begins at {wrappers[0].prefix}, which uses the keys that an earlier layer "
            "has chosen. Set VLLM_PP_LAYER_PARTITION so that each begins at an indexer."
        )
    lookers = lookers_of(config, ranks)
    for wrapper in (each for each in wrappers if each.indexer):
        wrapper.indexer = Indexer(wrapper.indexer, config, ranks, lookers)
    for module in model.modules():
        getattr(module, "look_with", lambda _: None)(lookers)


def separate_indexer_projections(model: nn.Module) -> None:
    """Give each indexer's `weights_proj` its own memory, so its format can differ from `wk`'s."""
    for indexer in model.modules():
        if hasattr(indexer, "wk_weights_proj") and hasattr(indexer, "weights_proj"):
            weight = indexer.get_parameter("weights_proj.weight")
            weight.data = weight.new_empty(weight.shape)
