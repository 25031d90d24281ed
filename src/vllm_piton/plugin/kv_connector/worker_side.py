"""The connector as a rank sees it."""

import time
from collections import Counter

from msgspec.structs import replace
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from vllm_piton.kv_transfer.messages import Card, Directory
from vllm_piton.kv_transfer.receiver import KVReceiver
from vllm_piton.kv_transfer.sender import KVSender
from vllm_piton.kv_transfer.transport import Transport, transport_class
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.kv_connector.cache_layout import Site
from vllm_piton.plugin.kv_connector.metadata import Engine, Instructions, Report
from vllm_piton.plugin.kv_connector.metrics import TransferStats

# For writing what has come: this share of a step's time, so that running streams hardly slow down.
_SHARE_OF_A_STEP, _LEAST_SECONDS = 0.5, 0.003


class RankSide:
    def __init__(self, config: KVTransferConfig, site: Site, stats: TransferStats) -> None:
        self._site, self._stats, station = site, stats, site.station(config)
        settings, holding = station.settings, site.cache.rank_info
        self._transport: Transport = transport_class(settings.transport)(station)
        self._outbox = KVSender(site.cache, settings.lease, counts_releases=site.rank == 0)
        self._inbox = KVReceiver(site.cache, self._transport, settings.timeout)
        if config.is_kv_producer:
            holding = replace(holding, address=self._transport.listen(self._outbox))
        directory, card = Directory(site.identity, site.peers.all_gather_object(holding)), None
        if config.is_kv_producer:
            self._transport.serve(directory)
            card = station.secret.seal_engine_token(
                Card(settings.transport, directory.ranks[0].address)
            )
        self.engine = Engine(directory, site.reaches, site.segment, card)
        self._began = 0.0
        self._causes: dict[str, str] = {}

    def begin_step(self, given: Instructions) -> None:
        for name in given.withdrawn:
            self._outbox.withdraw(name)
        for name, offer in given.offers.items():
            self._outbox.publish(name, offer, self._transport.demand_for(offer))
        self._outbox.begin_step(given.progress, given.has_tokens)
        for name, order in given.orders.items():
            self._inbox.start(name, order)
        for name in given.cancelled:
            self._inbox.cancel(name)
        for card, news in given.news if self._site.rank == 0 else ():
            self._transport.tell(card, news)
        self._began = time.monotonic()

    def layer_written(self, name: str) -> None:
        self._outbox.layer_written(self._site.numbers[name])

    def end_step(self) -> None:
        share = _SHARE_OF_A_STEP * (time.monotonic() - self._began)
        self._outbox.end_step()
        self._inbox.write_chunks(max(share, _LEAST_SECONDS))

    def results(self) -> KVConnectorTransferResults:
        outcomes = self._inbox.take_finished()
        self._causes = {name: cause for name, cause in outcomes.items() if cause}
        for name, cause in self._causes.items():
            logger.warning("The cache of request %r did not arrive: %s.", name, cause)
        return KVConnectorTransferResults(set(), set(outcomes), set(self._causes))

    def report(self) -> Report | None:
        done, (wanted, sent) = self._outbox.take_done(), self._outbox.take_traffic()
        self._stats.count("sent_bytes", sent)
        self._stats.count("received_bytes", self._inbox.take_bytes())
        return (
            Report(Counter(done), wanted, self._causes) if done or wanted or self._causes else None
        )

    def close(self) -> None:
        self._inbox.close()
        self._transport.close()
