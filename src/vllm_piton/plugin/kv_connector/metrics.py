"""The KV connector's statistics, for vLLM's log and for Prometheus."""

from itertools import product
from types import MappingProxyType
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from vllm_piton.kv_transfer.settings import STORE_TIERS

_COUNTERS = MappingProxyType(
    {
        "sent_bytes": "Bytes of KV cache that this server has sent.",
        "received_bytes": "Bytes of KV cache that this server has received.",
        "failures": "Requests whose KV cache could not be loaded.",
        "expired_leases": "Prompts whose blocks were freed before a decode server released them.",
    }
)
_STORE_COUNTERS = MappingProxyType(
    {
        "hits": "Requests that have loaded a prefix from a KV store.",
        "misses": "Requests for which a KV store had nothing beyond the local prefix cache.",
        "failed_loads": "Misses whose entries were listed, but proved damaged, gone or too slow.",
        "skipped_loads": "Requests whose stored prefix was computed, because that was faster.",
        "read_bytes": "Bytes that this server has read from a KV store.",
        "written_bytes": "Bytes that this server has written to a KV store.",
    }
)
_BUCKETS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300


class TransferStats(KVConnectorStats):
    """The KV transfer counts and load latencies that have not been reported yet."""

    def count(self, name: str, amount: int = 1) -> None:
        """Add `amount` to the named counter, such as "sent_bytes"."""
        if amount:
            self.data[name] = self.data.get(name, 0) + amount

    def count_for_store(self, tier: str, name: str, amount: int = 1) -> None:
        """Add `amount` to the named counter of a KV store's tier, such as "disk" and "hits"."""
        self.count(f"{tier}_{name}", amount)

    def record_latency(self, *seconds: float) -> None:
        """Record the latency of successful KV loads."""
        self.data.setdefault("seconds", []).extend(seconds)

    def take(self) -> "TransferStats | None":
        """Return the statistics since the last call, or None if there are none."""
        data, self.data = self.data, {}
        return TransferStats(data) if data else None

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "TransferStats":
        for name, value in other.data.items():
            self.data[name] = self.data[name] + value if name in self.data else value
        return self

    def reduce(self) -> dict[str, int | float]:
        counts = {name: count for name, count in self.data.items() if name != "seconds"}
        if not (seconds := self.data.get("seconds")):
            return counts
        return counts | {
            "loads": len(seconds),
            "mean_seconds": round(sum(seconds) / len(seconds), 3),
        }


class TransferMetrics(KVConnectorPromMetrics):
    """Exports `TransferStats` as Prometheus metrics, labelled by engine."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        prefix, labels = "vllm:piton_transfer_", self._labelnames
        metrics: dict[str, Any] = {
            name: self._counter_cls(name=prefix + name, documentation=meaning, labelnames=labels)
            for name, meaning in _COUNTERS.items()
        }
        histogram: Any = self._histogram_cls
        metrics["seconds"] = histogram(
            name=f"{prefix}seconds",
            documentation="Latency of loading a request's KV cache, with any wait for prefill.",
            labelnames=labels,
            buckets=_BUCKETS,
        )
        self._by_engine = {
            engine: {name: metric.labels(*values) for name, metric in metrics.items()}
            for engine, values in self.per_engine_labelvalues.items()
        }
        for name, meaning in _STORE_COUNTERS.items():
            counter = self._counter_cls(
                name=f"vllm:piton_kv_store_{name}",
                documentation=meaning,
                labelnames=[*labels, "tier"],
            )
            for (engine, values), tier in product(self.per_engine_labelvalues.items(), STORE_TIERS):
                self._by_engine[engine][f"{tier}_{name}"] = counter.labels(*values, tier)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        metrics = self._by_engine[engine_idx]
        for name in transfer_stats_data.keys() - {"seconds"}:
            metrics[name].inc(transfer_stats_data[name])
        for seconds in transfer_stats_data.get("seconds", ()):
            metrics["seconds"].observe(seconds)
