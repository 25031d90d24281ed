"""The KV connector's scheduler side: decides whether a request sends or receives its KV cache."""

from collections.abc import Callable
from typing import Any

from vllm.config import KVTransferConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.receiver import KVSource
from vllm_piton.kv_transfer.settings import SECONDARY, parse_transfer_settings
from vllm_piton.kv_transfer.store_lookup import StoreLookup
from vllm_piton.parallel.context.partition import KVShard
from vllm_piton.plugin.kv_connector.consumer import Consumer
from vllm_piton.plugin.kv_connector.metadata import HandshakeMetadata, StepMetadata, WorkerReport
from vllm_piton.plugin.kv_connector.metrics import TransferStats
from vllm_piton.plugin.kv_connector.producer import Producer
from vllm_piton.plugin.kv_connector.prompt_id import (
    prompt_info_of,
    transfer_param_str,
    transfer_params,
)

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
    ) -> None:
        """For a model with SSM layers, `truncate_prompt` drops a published prompt's last token."""
        self._truncate_prompt = truncate_prompt
        self._config, self._engine, self._stats = config, engine, stats
        self._settings = settings = parse_transfer_settings(config.kv_connector_extra_config)
        self._secret, self._metadata = Secret.from_settings(settings), StepMetadata()
        num_ranks = len(engine.directory.ranks)
        self.producer = Producer(manager, self._metadata, num_ranks, settings.lease)
        self.consumer = Consumer(manager, self._metadata, settings.lease)
        self._store_lookup = None
        if settings.has_store and config.is_kv_consumer:
            self._store_lookup = StoreLookup(
                settings, engine.directory, engine.window_reaches, engine.segment_size
            )

    @property
    def needs_steps(self) -> bool:
        """True if the engine must step even when idle: workers send and get metadata in steps."""
        return bool(self.producer or self._metadata)

    def add_request(self, request: Request) -> None:
        """Publish a new request's prompt, or register it for loading, by role and parameters."""
        config, engine_token = self._config, transfer_param_str(request, "remote_engine_id")
        remote_prefill = config.is_kv_consumer and self._has_flag(request, "do_remote_prefill")
        # No request is both, or two of them could wait for each other.
        remote_decode = not remote_prefill and self._has_flag(request, "do_remote_decode")
        is_stored = self._settings.has_store and not self._truncate_prompt
        publishes = config.is_kv_producer and (remote_decode or is_stored)
        if not (publishes or remote_prefill or self._store_lookup):
            return
        if not (prompt := prompt_info_of(request, self._secret, self._engine.segment_size)):
            return
        if publishes:
            prompt_id = (
                prompt.prompt_id if remote_decode else self._secret.derive_key(prompt.prompt_id)
            )
            self.producer.publish(request, prompt._replace(prompt_id=prompt_id))
            if self._truncate_prompt:
                self._truncate_prompt(request)
        if remote_prefill:
            # Only a router that gives a `transfer_id` can call both servers at the same time.
            may_wait = bool(transfer_param_str(request, "transfer_id"))
            source = KVSource(prompt.prompt_id, prompt.prefix_hashes, engine_token, may_wait)
            # If this engine is also the producer, the prompt is in its prefix cache.
            num_tokens = 0 if engine_token == self._engine.engine_token else prompt.num_tokens
            self.consumer.add(request, source, lambda: (num_tokens, KVShard()))
        elif self._store_lookup:
            poll = self._store_lookup.start(prompt.prefix_hashes, prompt.num_tokens)
            self.consumer.add(request, KVSource(prompt.prompt_id, prompt.prefix_hashes, None), poll)

    def build_metadata(self, scheduler_output: SchedulerOutput) -> StepMetadata:
        """Update the leases for a scheduled step, and return the workers' instructions for it."""
        self._stats.count("expired_leases", self.producer.update_leases(scheduler_output))
        self.consumer.renew_leases()
        self._metadata.has_tokens = bool(scheduler_output.total_num_scheduled_tokens)
        return self._metadata.take()

    def update_from_output(self, output: KVConnectorOutput) -> None:
        """End the leases and the loads that the workers have reported as over."""
        if isinstance(report := output.kv_connector_worker_meta, WorkerReport):
            self.producer.update_from_report(report)
        for request_id in output.finished_recving or ():
            if (seconds := self.consumer.end_load(request_id)) is None:
                continue
            if request_id in output.failed_recving:
                self._stats.count("failures")
            else:
                self._stats.record_latency(seconds)

    def finish_request(self, request: Request) -> dict[str, Any] | None:
        """End a request's transfers, and return any `kv_transfer_params` for its decode server."""
        self.consumer.finish(request.request_id)
        if request.status not in _COMPLETED:
            self.producer.withdraw(request.request_id)
            return None
        self.producer.finish(request.request_id)
        if not (self._engine.engine_token and self._has_flag(request, "do_remote_decode")):
            return None
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._engine.engine_token,
            "transfer_id": transfer_param_str(request, "transfer_id"),
        }

    def close(self) -> None:
        """Disconnect from the store, if there is one."""
        if self._store_lookup:
            self._store_lookup.close()

    def _has_flag(self, request: Request, flag: str) -> bool:
        is_primary = not self._config.kv_connector_extra_config.get(SECONDARY)
        return is_primary and bool(transfer_params(request).get(flag))
