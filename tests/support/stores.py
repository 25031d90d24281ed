"""Helpers for tests of KV stores."""

import subprocess
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from tests.support.cluster import cluster
from tests.support.disaggregation import Store
from tests.support.server import wait_for

OPTIONS = {"max_model_len": 512, "environment": {"PITON_TRANSFER_TOKEN": ""}}


@contextmanager
def server(model, folder, settings=(), **options):
    """Yield an engine with a store in `folder`, which has everything when the block ends."""
    settings = {"kv_store_dir": str(folder), **dict(settings)}
    with cluster(model, settings=settings, **OPTIONS | options) as ranks:
        yield ranks
        drain(ranks)


def drain(ranks):
    wait_for(lambda: ranks.metric("kv_cache_usage_perc") == 0, 20, 0.02)


def counted(ranks, name, tier="disk"):
    drain(ranks)
    return ranks.metric(f"piton_kv_store_{name}", ("tier", tier))


def from_store(ranks, prompts, **options):
    """Generate with an empty prefix cache."""
    drain(ranks)
    assert ranks.engine("reset_prefix_cache")
    return ranks.generate(prompts, **options)


def cached(outputs):
    return [output.num_cached_tokens for output in outputs]


@contextmanager
def mooncake_master(host):
    """Run Mooncake's master on a simulated host."""
    address = f"--rpc_address={host.address}", "--rpc_port=50051", "--metrics_host=127.0.0.1"
    program = Path(find_spec("mooncake").origin).with_name("mooncake_master")
    within = "ip", "netns", "exec", host.name
    with subprocess.Popen([*within, program, *address], stderr=subprocess.DEVNULL) as master:
        try:
            sockets = [*within, "ss", "--listening", "--tcp", "--numeric"]
            wait_for(lambda: b":50051" in subprocess.check_output(sockets), interval=0.05)
            yield Store(f"{host.address}:50051", master.pid)
        finally:
            master.kill()
