"""`PitonConnector`: vLLM's calls, passed on to the side that they are for."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from vllm_piton.plugin.kv_connector.cache_layout import Site
from vllm_piton.plugin.kv_connector.metadata import Engine, Instructions, Report
from vllm_piton.plugin.kv_connector.metrics import TransferMetrics, TransferStats
from vllm_piton.plugin.kv_connector.prompt_id import without_last_token
from vllm_piton.plugin.kv_connector.scheduler_side import SchedulerSide
from vllm_piton.plugin.kv_connector.worker_side import RankSide
from vllm_piton.plugin.lora.digests import has_adapter_digest


class PitonConnector(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.P2P
    _scheduler: SchedulerSide
    _rank: RankSide

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stats = TransferStats()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TransferStats:
        return TransferStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> TransferMetrics:
        return TransferMetrics(*args)

    def get_kv_connector_stats(self) -> TransferStats | None:
        return self._stats.take()

    def shutdown(self) -> None:
        for side in (vars(self).pop(name, None) for name in ("_rank", "_scheduler")):
            if side:
                side.close()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, Any]) -> None:
        (engine,), manager = metadata.values(), self._kv_cache_manager
        assert manager
        shorten = None
        if manager.kv_cache_config.has_mamba_layers:
            sizes = manager.block_pool.hash_block_size, self._vllm_config.num_hash_lookahead_tokens
            shorten = partial(without_last_token, *sizes)
        own = self._kv_transfer_config, manager, engine, self._stats
        self._scheduler = SchedulerSide(*own, shorten)

    def on_new_request(self, request: Request) -> None:
        """`PitonScheduler` calls it again for a request whose adapter is named later."""
        if has_adapter_digest(request):
            self._scheduler.add(request)

    def may_load_async(self, request: Request) -> bool:
        return request.request_id in self._scheduler.ordering

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.ordering.lacking(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.ordering.allocated(request.request_id, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Instructions:
        return self._scheduler.instructions(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.hear(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request)

    def on_preemption(self, request: Request) -> None:
        """`PitonScheduler` calls it, since it wants the blocks within the same step."""
        self._scheduler.offering.preempt(request.request_id)

    def withdraw(self, request: Request) -> None:
        """Takes back the offer of a prompt whose adapter has changed."""
        self._scheduler.offering.withdraw(request.request_id)

    def detach_prompt(self, request: Request) -> None:
        """Lets a prompt's offer keep its blocks while the request computes others."""
        self._scheduler.offering.finish(request.request_id)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.offering.frees_blocks_soon

    # In a rank.

    def attach(self, site: Site) -> None:
        """In the place of `register_kv_caches`, whose tensors would not tell their layout."""
        self._rank = RankSide(self._kv_transfer_config, site, self._stats)

    def get_handshake_metadata(self) -> Engine:
        return self._rank.engine

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        assert isinstance(self._connector_metadata, Instructions)
        self._rank.begin_step(self._connector_metadata)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers are here."""

    def save_kv_layer(self, layer_name: str, *_: Any, **__: Any) -> None:
        self._rank.layer_written(layer_name)

    def wait_for_save(self) -> None:
        self._rank.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._rank.results()

    def build_connector_worker_meta(self) -> Report | None:
        return self._rank.report()
