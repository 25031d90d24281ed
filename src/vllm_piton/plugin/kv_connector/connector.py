"""`PitonConnector`, the KV connector that vLLM calls for P/D disaggregation and KV stores."""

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

from vllm_piton.kv_transfer.settings import CACHE_ONLY
from vllm_piton.plugin.kv_connector.cache_layout import CacheLayout
from vllm_piton.plugin.kv_connector.metadata import HandshakeMetadata, StepMetadata, WorkerReport
from vllm_piton.plugin.kv_connector.metrics import TransferMetrics, TransferStats
from vllm_piton.plugin.kv_connector.prompt_id import drop_last_prompt_token
from vllm_piton.plugin.kv_connector.scheduler_side import SchedulerSide
from vllm_piton.plugin.kv_connector.worker_side import WorkerSide
from vllm_piton.plugin.lora.digests import has_adapter_digest


class PitonConnector(KVConnectorBase_V1, SupportsHMA):
    """Delegates vLLM's KV connector calls to a `SchedulerSide` or a `WorkerSide`.

    The scheduler and each worker have their own instance, which has only the one side.
    """

    _scheduler: SchedulerSide
    _worker: WorkerSide

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stats = TransferStats()

    @property
    def requires_kv_delivery(self) -> bool:
        is_cache_only = CACHE_ONLY in self._kv_transfer_config.kv_connector_extra_config
        return super().requires_kv_delivery and not is_cache_only

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TransferStats:
        return TransferStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> TransferMetrics:
        return TransferMetrics(*args)

    def get_kv_connector_stats(self) -> TransferStats | None:
        return self._stats.take()

    def shutdown(self) -> None:
        for side in (vars(self).pop(name, None) for name in ("_worker", "_scheduler")):
            if side:
                side.close()

    # Scheduler side.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, Any]) -> None:
        """Build the scheduler side from the handshake metadata of the engine's first worker."""
        (handshake,), manager = metadata.values(), self._kv_cache_manager
        assert manager
        truncate_prompt = None
        if manager.kv_cache_config.has_mamba_layers:
            sizes = manager.block_pool.hash_block_size, self._vllm_config.num_hash_lookahead_tokens
            truncate_prompt = partial(drop_last_prompt_token, *sizes)
        multimodal = self._vllm_config.model_config.multimodal_config
        hashes_images = self._vllm_config.cache_config.enable_prefix_caching or bool(
            multimodal and multimodal.mm_processor_cache_gb
        )
        arguments = self._kv_transfer_config, manager, handshake, self._stats
        self._scheduler = SchedulerSide(*arguments, truncate_prompt, hashes_images)

    def on_new_request(self, request: Request) -> None:
        """Register a request for sending or receiving its prompt's KV cache.

        A LoRA request is skipped until its adapter has a digest. `PitonScheduler` then calls again.
        """
        if has_adapter_digest(request):
            self._scheduler.add_request(request)

    def may_load_async(self, request: Request) -> bool:
        return request.request_id in self._scheduler.consumer

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        num_tokens = self._scheduler.consumer.num_external_tokens(request, num_computed_tokens)
        return num_tokens, bool(num_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        tier = self._scheduler.tier_of_load(request.request_id)
        local = {"memory": CacheHitSource.HOST, "disk": CacheHitSource.DISK}
        source = local.get(tier or "", CacheHitSource.P2P)
        return {source: num_external_tokens} if num_external_tokens else {}

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.start_load(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepMetadata:
        return self._scheduler.build_metadata(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.update_from_output(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Return the response's `kv_transfer_params`. Leases hold blocks, so vLLM need not."""
        return False, self._scheduler.finish_request(request)

    def on_preemption(self, request: Request) -> None:
        """Free a preempted request's leased blocks, for `PitonScheduler` to reuse in this step."""
        self._scheduler.producer.preempt(request.request_id)

    def before_prefix_cache_reset(self) -> None:
        """Give up a store's unfinished writes, whose blocks would make the reset fail."""
        self._scheduler.producer.withdraw_unawaited()

    def withdraw(self, request: Request) -> None:
        """Stop sending a request's prompt, because its LoRA adapter has changed."""
        self._scheduler.producer.withdraw(request.request_id)

    def detach_prompt(self, request: Request) -> None:
        """Let a published prompt keep its current blocks, while its request goes on in others."""
        self._scheduler.producer.finish(request.request_id)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.producer.has_pending_frees

    # Worker side.

    def attach(self, layout: CacheLayout) -> None:
        """Build the worker side. This replaces `register_kv_caches`, which gives no layout."""
        self._worker = WorkerSide(self._kv_transfer_config, layout, self._stats)

    def get_handshake_metadata(self) -> HandshakeMetadata:
        return self._worker.handshake_metadata

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        assert isinstance(self._connector_metadata, StepMetadata)
        self._worker.begin_step(self._connector_metadata)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Return at once: a request is scheduled only when all its layers have been received."""

    def save_kv_layer(self, layer_name: str, *_: Any, **__: Any) -> None:
        """Start sending one layer's KV cache, while the later layers are still being computed."""
        self._worker.layer_written(layer_name)

    def wait_for_save(self) -> None:
        """Queue KV chunks to send and write the received ones, without waiting for the network."""
        self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results()

    def build_connector_worker_meta(self) -> WorkerReport | None:
        return self._worker.take_report()
