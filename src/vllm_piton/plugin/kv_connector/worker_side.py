"""The KV connector's worker side: runs one rank's `KVSender`, `KVReceiver` and transport."""

import time
from collections import Counter

from msgspec.structs import replace
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from vllm_piton.kv_transfer.messages import Directory, EngineToken
from vllm_piton.kv_transfer.receiver import KVReceiver
from vllm_piton.kv_transfer.sender import KVSender
from vllm_piton.kv_transfer.store.transport import StoreTransport
from vllm_piton.kv_transfer.transport import Transport, transport_class
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.kv_connector.cache_layout import CacheLayout
from vllm_piton.plugin.kv_connector.metadata import HandshakeMetadata, StepMetadata, WorkerReport
from vllm_piton.plugin.kv_connector.metrics import TransferStats

# Writing received KV chunks may take this share of a step's time, so that decodes hardly slow down.
_WRITE_SHARE, _MIN_WRITE_SECONDS = 0.5, 0.003
# A step without tokens waits this long for KV chunks. Many short steps would slow a load down.
_IDLE_SECONDS = 0.015


class WorkerSide:
    """Carries out the scheduler's `StepMetadata` on one rank. All ranks build theirs together."""

    def __init__(self, config: KVTransferConfig, layout: CacheLayout, stats: TransferStats) -> None:
        self._layout, self._stats, endpoint = layout, stats, layout.endpoint(config)
        settings, rank_info = endpoint.settings, layout.kv_cache.rank_info
        self._transport: Transport = transport_class(settings.transport_name)(endpoint)
        self._is_cache_only = settings.is_cache_only
        self._sender = KVSender(endpoint.kv_cache, settings.lease, counts_releases=layout.rank == 0)
        self._receiver = KVReceiver(endpoint.kv_cache, self._transport, settings.timeout)
        if config.is_kv_producer:
            self._sender.start()
            rank_info = replace(rank_info, address=self._transport.listen(self._sender))
        directory = Directory(layout.fingerprint, layout.peers.all_gather_object(rank_info))
        engine_token = None
        if config.is_kv_producer:
            self._transport.serve(directory)
        if config.is_kv_producer and not self._is_cache_only:
            engine_token = endpoint.secret.seal_engine_token(
                EngineToken(settings.transport, directory.ranks[0].address)
            )
        self.handshake_metadata = HandshakeMetadata(
            directory, layout.window_reaches, layout.segment_size, engine_token
        )
        self._step_began = self._step_ended = time.monotonic()
        self._may_wait = False
        self._causes: dict[str, str] = {}

    def begin_step(self, metadata: StepMetadata) -> None:
        """Publish and withdraw prompts, start and cancel loads, and notify producers."""
        for request_id in metadata.to_withdraw:
            self._sender.withdraw(request_id)
        for request_id, prompt in metadata.to_publish.items():
            self._sender.publish(request_id, prompt, self._transport.push(prompt))
        self._sender.begin_step(metadata.progress, metadata.has_tokens)
        for request_id, request in metadata.to_recv.items():
            self._receiver.start(request_id, request)
        for request_id in metadata.to_cancel:
            self._receiver.cancel(request_id)
        for engine_token, message in metadata.notifications if self._layout.rank == 0 else ():
            self._transport.notify(engine_token, message)
        self._step_began = time.monotonic()
        self._may_wait = self._layout.steps_alone and not metadata.has_tokens

    def layer_written(self, layer_name: str) -> None:
        """Tell the sender that this layer's KV cache is written, so that it can be sent."""
        self._sender.layer_written(self._layout.layer_indices[layer_name])

    def end_step(self) -> None:
        """Queue the step's remaining KV chunks, and write received ones for a limited time."""
        # An asynchronous device has yet to run this step. It sets the pace of the steps, though.
        is_asynchronous = self._layout.kv_cache.device.copies.is_asynchronous
        step_seconds = time.monotonic() - (
            self._step_ended if is_asynchronous else self._step_began
        )
        self._sender.end_step()
        self._receiver.write_chunks(max(_WRITE_SHARE * step_seconds, _MIN_WRITE_SECONDS))
        if self._may_wait:
            self._receiver.await_chunks(_IDLE_SECONDS)
        self._step_ended = time.monotonic()

    def take_results(self) -> KVConnectorTransferResults:
        """Return the loads that have finished or failed since the last call, and log failures."""
        finished = self._receiver.take_finished()
        self._causes = {request_id: cause for request_id, cause in finished.items() if cause}
        for request_id, cause in self._causes.items():
            logger.warning("The KV cache of request %r did not arrive: %s.", request_id, cause)
        return KVConnectorTransferResults(set(), set(finished), set(self._causes))

    def take_report(self) -> WorkerReport | None:
        """Return this step's report for the scheduler, or None. Call it after `take_results`."""
        done, (active_ids, sent_bytes) = self._sender.take_done(), self._sender.take_traffic()
        received_bytes = self._receiver.take_received_bytes()
        if isinstance(self._transport, StoreTransport):
            for (tier, counter), num_bytes in self._transport.store.take_traffic().items():
                self._stats.count_for_store(tier, counter, num_bytes)
        if not self._is_cache_only:
            self._stats.count("sent_bytes", sent_bytes)
            self._stats.count("received_bytes", received_bytes)
        # A cause may fail its request, which a cache must never do.
        causes = {} if self._is_cache_only else self._causes
        has_news = done or active_ids or causes
        return WorkerReport(Counter(done), active_ids, causes) if has_news else None

    def close(self) -> None:
        """Cancel all loads, and close the transport."""
        self._receiver.close()
        self._sender.close()
        self._transport.close()
