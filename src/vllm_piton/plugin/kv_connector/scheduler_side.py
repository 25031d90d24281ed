"""The connector as the scheduler sees it."""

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
from vllm_piton.plugin.kv_connector.consumer import Ordering
from vllm_piton.plugin.kv_connector.metadata import Engine, Instructions, Report
from vllm_piton.plugin.kv_connector.metrics import TransferStats
from vllm_piton.plugin.kv_connector.producer import Offering
from vllm_piton.plugin.kv_connector.prompt_id import prompt_of, transfer_param_str, transfer_params

_COMPUTED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED


class SchedulerSide:
    def __init__(
        self,
        config: KVTransferConfig,
        manager: KVCacheManager,
        engine: Engine,
        stats: TransferStats,
        shorten: Callable[[Request], None] | None,
    ) -> None:
        """A model with states must `shorten` each prompt that it offers."""
        self._shorten = shorten
        self._config, self._engine, self._stats = config, engine, stats
        self._settings = settings = parse_transfer_settings(config.kv_connector_extra_config)
        self._secret, self._instructions = Secret.from_settings(settings), Instructions()
        ranks = len(engine.directory.ranks)
        self.offering = Offering(manager, self._instructions, ranks, settings.lease)
        self.ordering = Ordering(manager, self._instructions, settings.lease)
        self._catalog = None
        if settings.has_store and config.is_kv_consumer:
            self._catalog = StoreLookup(settings, engine.directory, engine.reaches, engine.segment)

    @property
    def needs_steps(self) -> bool:
        """The ranks serve their readers and hear from the scheduler only in steps."""
        return bool(self.offering or self._instructions)

    def add(self, request: Request) -> None:
        config, card = self._config, transfer_param_str(request, "remote_engine_id")
        orders = config.is_kv_consumer and self._asks(request, "do_remote_prefill")
        # No request is both, or two of them could wait for each other.
        is_awaited = not orders and self._asks(request, "do_remote_decode")
        is_stored = self._settings.has_store and not self._shorten
        offers = config.is_kv_producer and (is_awaited or is_stored)
        if not (offers or orders or self._catalog):
            return
        if not (prompt := prompt_of(request, self._secret, self._engine.segment)):
            return
        if offers:
            key = prompt.prompt_id if is_awaited else self._secret.derive_key(prompt.prompt_id)
            self.offering.add(request, prompt._replace(prompt_id=key))
            if self._shorten:
                self._shorten(request)
        if orders:
            # Only a caller that names the transfer can call both servers at once.
            source = KVSource(
                prompt.prompt_id,
                prompt.prefix_hashes,
                card,
                bool(transfer_param_str(request, "transfer_id")),
            )
            # What this very engine computes is in its prefix cache.
            tokens = 0 if card == self._engine.card else prompt.num_tokens
            self.ordering.add(request, source, lambda: (tokens, KVShard()))
        elif self._catalog:
            inquiry = self._catalog.inquire(prompt.prefix_hashes, prompt.num_tokens)
            self.ordering.add(
                request, KVSource(prompt.prompt_id, prompt.prefix_hashes, None), inquiry
            )

    def instructions(self, scheduled: SchedulerOutput) -> Instructions:
        self._stats.count("expired_leases", self.offering.plan(scheduled))
        self.ordering.renew_leases()
        self._instructions.has_tokens = bool(scheduled.total_num_scheduled_tokens)
        return self._instructions.take()

    def hear(self, output: KVConnectorOutput) -> None:
        if isinstance(report := output.kv_connector_worker_meta, Report):
            self.offering.hear(report)
        for name in output.finished_recving or ():
            if (seconds := self.ordering.arrived(name)) is None:
                continue
            if name in output.failed_recving:
                self._stats.count("failures")
            else:
                self._stats.time(seconds)

    def finish(self, request: Request) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` for the decode server."""
        self.ordering.finish(request.request_id)
        if request.status not in _COMPUTED:
            self.offering.withdraw(request.request_id)
            return None
        self.offering.finish(request.request_id)
        if not (self._engine.card and self._asks(request, "do_remote_decode")):
            return None
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._engine.card,
            "transfer_id": transfer_param_str(request, "transfer_id"),
        }

    def close(self) -> None:
        if self._catalog:
            self._catalog.close()

    def _asks(self, request: Request, flag: str) -> bool:
        answers = not self._config.kv_connector_extra_config.get(SECONDARY)
        return answers and bool(transfer_params(request).get(flag))
