"""The KV connector's scheduler side: decides whether a request sends or receives its KV cache."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.config import KVTransferConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.receiver import KVSource
from vllm_piton.kv_transfer.settings import parse_transfer_settings
from vllm_piton.kv_transfer.store.interface import EntryNames
from vllm_piton.kv_transfer.store.load_policy import LoadPolicy
from vllm_piton.kv_transfer.store.lookup import StoreGeometry, StoreLookup
from vllm_piton.kv_transfer.store.tiers import TieredStore
from vllm_piton.kv_transfer.transport import transport_class
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.kv_connector.cache_layout import own_address
from vllm_piton.plugin.kv_connector.consumer import Available, Consumer
from vllm_piton.plugin.kv_connector.metadata import HandshakeMetadata, StepMetadata, WorkerReport
from vllm_piton.plugin.kv_connector.metrics import TransferStats
from vllm_piton.plugin.kv_connector.producer import Producer
from vllm_piton.plugin.kv_connector.prompt_id import (
    prompt_info_of,
    transfer_param_str,
    transfer_params,
)
from vllm_piton.plugin.kv_connector.store_reader import NOTHING, StoreReader
from vllm_piton.plugin.kv_connector.store_writer import StoreWriter

_COMPLETED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED


class SchedulerSide:
    """Hands each request to a `Producer` or a `Consumer`, and builds the workers' metadata."""

    def __init__(
        self,
        config: KVTransferConfig,
        manager: KVCacheManager,
        engine: HandshakeMetadata,
        stats: TransferStats,
        truncate_prompt: Callable[[Request], None] | None,
        hashes_images: bool,
    ) -> None:
        """For a model with SSM layers, `truncate_prompt` drops a published prompt's last token.

        Without `hashes_images`, vLLM numbers them, so a store would mistake one for another.
        """
        self._truncate_prompt, self._hashes_images = truncate_prompt, hashes_images
        self._config, self._engine, self._stats = config, engine, stats
        self._settings = settings = parse_transfer_settings(config.kv_connector_extra_config)
        self._is_cache_only = settings.is_cache_only
        self._secret, self._metadata = Secret.from_settings(settings), StepMetadata()
        num_ranks = len(engine.directory.ranks)
        self.producer = Producer(manager, self._metadata, num_ranks, settings.lease)
        self.consumer = Consumer(manager, self._metadata, settings.lease)
        self._reader: StoreReader | None = None
        self._writer: StoreWriter | None = None
        if settings.has_store:
            self._open_store(manager)

    @property
    def needs_steps(self) -> bool:
        """True if the engine must step even when idle: workers send and get metadata in steps."""
        return self.producer.needs_steps or bool(self._metadata)

    def add_request(self, request: Request) -> None:
        """Publish a new request's prompt, or register it for loading, by role and parameters."""
        config = self._config
        remote_prefill = config.is_kv_consumer and self._has_flag(request, "do_remote_prefill")
        # No request is both, or two of them could wait for each other.
        if remote_prefill:
            self._await_prompt(request)
        elif config.is_kv_producer and self._has_flag(request, "do_remote_decode"):
            self._publish_prompt(request)
        if not self._is_storable(request):
            return
        if self._writer and request.request_id not in self.producer:
            self._writer.add(request)
        if self._reader and not remote_prefill:
            self.consumer.add(request, NOTHING.source, partial(self._reader.poll, request))

    def start_load(self, request: Request, blocks: KVCacheBlocks, num_tokens: int) -> None:
        """Have the workers load `num_tokens` into a request's new blocks. 0 gives up the load."""
        self.consumer.start_load(request.request_id, blocks, num_tokens)
        if self._reader:
            self._reader.admit(request.request_id, num_tokens > 0)

    def tier_of_load(self, request_id: str) -> str | None:
        """Return the tier of the store from which a request is being loaded, if there is one."""
        return self._reader.tier_of_load(request_id) if self._reader else None

    def build_metadata(self, scheduler_output: SchedulerOutput) -> StepMetadata:
        """Update the leases for a scheduled step, and return the workers' instructions for it."""
        if self._writer:
            self._writer.update(scheduler_output)
        self._stats.count("expired_leases", self.producer.update_leases(scheduler_output))
        self.consumer.renew_leases()
        self._metadata.has_tokens = bool(scheduler_output.total_num_scheduled_tokens)
        return self._metadata.take()

    def update_from_output(self, output: KVConnectorOutput) -> None:
        """End the leases and the loads that the workers have reported as over."""
        if isinstance(report := output.kv_connector_worker_meta, WorkerReport):
            self.producer.update_from_report(report)
        for request_id in output.finished_recving or ():
            if not (load := self.consumer.end_load(request_id)):
                continue
            has_failed = request_id in output.failed_recving
            if self._reader:
                stored_hashes = self._reader.end_load(request_id, load, has_failed)
                if self._writer:
                    self._writer.leave_out(request_id, stored_hashes)
            if self._is_cache_only:
                continue
            if has_failed:
                self._stats.count("failures")
            else:
                self._stats.record_latency(time.monotonic() - load.began)

    def finish_request(self, request: Request) -> dict[str, Any] | None:
        """End a request's transfers, and return any `kv_transfer_params` for its decode server."""
        self.consumer.finish(request.request_id)
        if self._reader:
            self._reader.forget(request.request_id)
        if self._writer:
            self._writer.finish(request, self._is_storable(request))
        remote_decode = self._engine.engine_token and self._has_flag(request, "do_remote_decode")
        # A stop string aborts its request, whose prompt a store should get all the same.
        is_aborted = request.status == RequestStatus.FINISHED_ABORTED
        if request.status not in _COMPLETED and (remote_decode or not is_aborted):
            self.producer.withdraw(request.request_id)
            return None
        self.producer.finish(request.request_id)
        if not remote_decode:
            return None
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._engine.engine_token,
            "transfer_id": transfer_param_str(request, "transfer_id"),
        }

    def close(self) -> None:
        """Disconnect from the store, if there is one."""
        if self._reader:
            self._reader.close()

    def _open_store(self, manager: KVCacheManager) -> None:
        engine, settings, policy = self._engine, self._settings, LoadPolicy()
        block_size = max(group.block_size for group in manager.coordinator.single_type_managers)
        state_interval = block_size if manager.kv_cache_config.has_mamba_layers else 0
        geometry = StoreGeometry(
            engine.window_reaches, engine.segment_size, state_interval, settings.joins_heads
        )
        for name, tier in settings.local.tiers.items() if settings.local else ():
            place = repr(tier.folder) if name == "disk" else "host memory"
            logger.info(
                "Piton stores up to %g GiB of KV cache in %s.", tier.max_bytes / 2**30, place
            )
        if not settings.local:
            logger.info("Piton uses the KV store at %r.", settings.store)
        if self._config.is_kv_producer:
            self._writer = StoreWriter(manager, self.producer, self._secret, geometry, policy)
        if self._config.is_kv_consumer or self._is_cache_only:
            transport = transport_class(settings.transport_name)
            store = TieredStore(transport.open_stores(settings, own_address(settings), False))
            names = EntryNames.for_model(self._secret, engine.directory.fingerprint)
            lookup = StoreLookup(store, names, engine.directory, geometry)
            count = self._stats.count_for_store
            self._reader = StoreReader(lookup, policy, self._secret, engine.segment_size, count)

    def _publish_prompt(self, request: Request) -> None:
        if prompt := prompt_info_of(request, self._secret, self._engine.segment_size):
            self.producer.publish(request, prompt)
            if self._truncate_prompt:
                self._truncate_prompt(request)

    def _await_prompt(self, request: Request) -> None:
        if not (prompt := prompt_info_of(request, self._secret, self._engine.segment_size)):
            return
        engine_token = transfer_param_str(request, "remote_engine_id")
        # Only a router that gives a `transfer_id` can call both servers at the same time.
        may_wait = bool(transfer_param_str(request, "transfer_id"))
        source = KVSource(prompt.prompt_id, prompt.prefix_hashes, engine_token, may_wait)
        # If this engine is also the producer, the prompt is in its prefix cache.
        num_tokens = 0 if engine_token == self._engine.engine_token else prompt.num_tokens
        self.consumer.add(request, source, lambda _: Available(num_tokens, source))

    def _is_storable(self, request: Request) -> bool:
        return self._hashes_images or not request.mm_features

    def _has_flag(self, request: Request, flag: str) -> bool:
        return not self._is_cache_only and bool(transfer_params(request).get(flag))
