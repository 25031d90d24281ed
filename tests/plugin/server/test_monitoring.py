"""One real server, from its metrics and the dashboard's queries to a freeze and a clean stop."""

import json
from pathlib import Path

import promql_parser
import pytest

from tests.plugin.server.support import (
    complete,
    completion,
    exit_status,
    half_sent,
    health,
    samples,
    tiny_server,
    tokens_of,
    total,
    warnings_in,
)
from tests.support.server import wait_for

ROOT = Path(__file__).parents[3]
DASHBOARD = json.loads((ROOT / "deploy/grafana/piton.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
TRANSFER = {"kv_connector": "PitonConnector", "kv_role": "kv_both", "kv_port": 0}
FLAGS = "--shutdown-timeout=60", f"--kv-transfer-config={json.dumps(TRANSFER)}"


def selectors(query):
    """Yield each metric's name in a PromQL query, with its matchers and the labels to group by."""
    pending = [(promql_parser.parse(query.replace("$__rate_interval", "1m")), set())]
    for node, grouped in pending:
        if isinstance(node, promql_parser.VectorSelector):
            yield node.name, node.matchers.matchers, grouped
        if isinstance(node, promql_parser.AggregateExpr) and node.modifier:
            grouped = grouped | set(node.modifier.labels)
        children = [getattr(node, x, None) for x in ("expr", "lhs", "rhs", "vector_selector")]
        pending += [(x, grouped) for x in (*children, *getattr(node, "args", ())) if x is not None]


def is_answered(query, exported):
    """Return whether each selector of the query finds a series that has the labels it names."""

    def finds(sample, name, matchers, grouped):
        # Prometheus adds this label.
        labels = sample.labels | {"instance": "server"}
        equal = {x.name: x.value for x in matchers if x.op == promql_parser.MatchOp.Equal}
        has_labels = grouped | {x.name for x in matchers} <= labels.keys()
        return sample.name == name and has_labels and equal.items() <= labels.items()

    found = [any(finds(x, *selector) for x in exported) for selector in selectors(query)]
    return bool(found) and all(found)


def check_metrics(server):
    assert total(server, "health", status="ready") == total(server, "health") == 1
    (device,) = (x.labels for x in samples(server) if x.name == "vllm:piton_device_info")
    assert device["device"] == "cpu"
    assert f"instruction set: {device['instruction_set']}" in server.log.read_text()
    assert 63e6 < total(server, "memory_budget_bytes", use="kv_cache") <= 64 << 20
    for use in ("weights", "step"):
        assert total(server, "memory_budget_bytes", use=use) > 0
    resident = total(server, "memory_resident_bytes", use="process_private")
    memory = server.engine().memory_info()
    assert resident == pytest.approx(memory.rss - memory.shared, rel=0.2)
    assert total(server, "memory_resident_bytes", use="kv_cache") < 32 << 20

    wait_for(lambda: total(server, "steps_total", kind="decode", mode="replayed") == 3)
    assert total(server, "steps_total", kind="prefill", mode="replayed") == 1
    assert total(server, "steps_total", mode="eager") == 0
    for phase in ("prepare", "forward", "logits", "sample", "kv_transfer"):
        assert total(server, "step_seconds_total", kind="decode", phase=phase) > 0
    assert total(server, "step_seconds_total", phase="draft") == 0


def check_dashboard_and_guide(exported):
    assert [query for query in QUERIES if not is_answered(query, exported)] == []
    for wrong in (
        "vllm:piton_no",
        'vllm:piton_health{status="x"}',
        "sum by (x) (vllm:piton_health)",
    ):
        assert not is_answered(f"1 + scalar({wrong})", exported)
    names = {x.name for x in exported if x.name.startswith("vllm:piton_")}
    own = {x for x in names if "_transfer_" not in x and not x.endswith("_created")}
    guide = "".join(
        (ROOT / "docs/guides" / x).read_text() for x in ("monitoring.md", "kv-store.md")
    )
    assert [x for x in own if f"`{x}`" not in guide or x not in "".join(QUERIES)] == []


def test_a_server_reports_freezes_recovers_drains_and_stops(tiny, tmp_path):
    """These are one test, since a server takes longer to start than any of them."""
    with tiny_server(tiny("llama"), *FLAGS, log=tmp_path / "log") as server:
        processes, expected = server.processes(), tokens_of(complete(server).json())
        check_metrics(server)
        check_dashboard_and_guide(samples(server))

        server.engine().suspend()
        wait_for(lambda: health(server) == "frozen", 30)
        assert complete(server).status_code == 503
        assert total(server, "health", status="frozen") == 1
        server.engine().resume()
        wait_for(lambda: health(server) == "ready")

        with half_sent(server, completion()) as finish:
            server.process.terminate()
            wait_for(lambda: health(server) == "draining")
            assert complete(server).status_code == 503
            assert tokens_of(finish()) == expected
        assert exit_status(server, processes) == 0
    (warning,) = warnings_in(server.log)
    assert "Engine 0 is frozen" in warning


@pytest.mark.full
def test_eager_steps_and_drafts_are_told_apart(tiny, tmp_path):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    flags = "--enforce-eager", f"--speculative-config={json.dumps(drafts)}"
    with tiny_server(tiny("llama"), *flags, log=tmp_path / "log") as server:
        complete(server, max_tokens=20).raise_for_status()
        wait_for(lambda: total(server, "steps_total", kind="decode", mode="eager") >= 5)
        assert total(server, "steps_total", kind="prefill") == 1
        assert total(server, "steps_total", mode="replayed") == 0
        assert total(server, "step_seconds_total", phase="draft") > 0
