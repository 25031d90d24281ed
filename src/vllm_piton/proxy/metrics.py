"""The proxy's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from vllm_piton.proxy.bodies import BodyBudget
from vllm_piton.proxy.fleet import Fleet
from vllm_piton.proxy.servers import State


class Metrics(Collector):
    """The counters that requests add to, and the gauges that are read from the fleet."""

    def __init__(self, fleet: Fleet, budget: BodyBudget) -> None:
        self._fleet, self._budget = fleet, budget
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"piton_proxy_{name}", meaning, labels, registry=registry)

        self.requests = counter(
            "requests", "Finished requests, by route and HTTP status.", "route", "status"
        )
        self.retries = counter(
            "retries", "Retries, by the role of the server that caused them.", "role", "reason"
        )
        self.cut_responses = counter(
            "cut_responses",
            "Responses that ended in an error after status 200.",
            "route",
        )
        self.prefill_bytes = counter("prefill_bytes", "Bytes of the requests sent to prefill.")
        self.prefill_matched_bytes = counter(
            "prefill_matched_bytes", "Bytes of prompt prefixes sent to the same engine as before."
        )
        self.latency = Histogram(
            "piton_proxy_request_seconds",
            "Request latency, to the last byte of the response.",
            ["route"],
            buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300),
            registry=registry,
        )

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the gauges of each server's health and load, and of the bodies in memory."""

        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"piton_proxy_{name}", meaning, labels=labels)

        up = gauge("server_up", "1 for a server that gets new work.", "role", "url")
        states = gauge(
            "server_state", "1 for the state that a server is in.", "role", "url", "state"
        )
        meaning = "Open requests on a decode server, and their bytes on a prefill server."
        load = gauge("server_load", meaning, "role", "url")
        for server in self._fleet.servers:
            labels = [server.role, server.address.url]
            up.add_metric(labels, server.state is State.UP)
            load.add_metric(labels, sum(engine.load for engine in server.engines))
            for state in State:
                states.add_metric([*labels, state.value], server.state is state)
        bodies = gauge("open_body_bytes", "Bytes of the request bodies in memory.")
        bodies.add_metric([], self._budget.used)
        yield from (up, states, load, bodies)
