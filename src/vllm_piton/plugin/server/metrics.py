"""Exports the workers' reports, and the server's health, as `vllm:piton_*` metrics."""

from prometheus_client import Counter, Gauge

from vllm_piton.plugin.monitoring.report import Report
from vllm_piton.plugin.server.status import Status

_RANK_LABELS = "model_name", "engine", "rank"
_DEVICE_LABELS = "device", "instruction_set", "threads"


def _gauge(name: str, meaning: str, *labels: str) -> Gauge:
    return Gauge(f"vllm:piton_{name}", meaning, labels, multiprocess_mode="mostrecent")


class Metrics:
    """Piton's metrics in this process's registry. Only one API server of several may have them."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._health = _gauge(
            "health", "1 for the status that /health gives, else 0.", "model_name", "status"
        )
        self._device = _gauge(
            "device_info", "The device of a rank. Always 1.", *_RANK_LABELS, *_DEVICE_LABELS
        )
        self._budget = _gauge(
            "memory_budget_bytes", "The memory that is planned for a use.", *_RANK_LABELS, "use"
        )
        self._resident = _gauge(
            "memory_resident_bytes", "The memory that a use holds now.", *_RANK_LABELS, "use"
        )
        self._steps = Counter(
            "vllm:piton_steps",
            "Steps with tokens, by whether a graph was replayed.",
            (*_RANK_LABELS, "kind", "mode"),
        )
        self._step_seconds = Counter(
            "vllm:piton_step_seconds",
            "The time that steps have spent in a phase, on the host.",
            (*_RANK_LABELS, "kind", "phase"),
        )
        self._drafts = Counter(
            "vllm:piton_self_draft_tokens",
            "The tokens that the model has drafted for itself.",
            (*_RANK_LABELS, "source", "outcome"),
        )
        self._totals: dict[tuple[object, ...], float] = {}

    def set_status(self, status: Status) -> None:
        """Export the server's health."""
        for each in Status:
            self._health.labels(self._model_name, each.value).set(each is status)

    def record(self, report: Report) -> None:
        """Export a rank's report, which must not be older than its last."""
        rank = self._model_name, report.engine, report.rank
        self._device.labels(*rank, *(report.device.get(x, "") for x in _DEVICE_LABELS)).set(1)
        for gauge, sizes in ((self._budget, report.budget), (self._resident, report.resident)):
            for use, size in sizes.items():
                gauge.labels(*rank, use).set(size)
        for counter, table in (
            (self._steps, report.steps),
            (self._step_seconds, report.step_seconds),
            (self._drafts, report.drafts),
        ):
            for label, totals in table.items():
                for inner_label, total in totals.items():
                    self._raise_to(total, counter, *rank, label, inner_label)

    def _raise_to(self, total: float, counter: Counter, *labels: object) -> None:
        key = counter, *labels
        if total != (last := self._totals.get(key)):
            counter.labels(*labels).inc(total - (last or 0))
            self._totals[key] = total
