"""A prefill engine and a decode engine, joined by a real transport."""

import ctypes
import os
import re
import secrets
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from vllm import SamplingParams
from vllm.config import KVTransferConfig

from tests.support.cluster import cluster
from tests.support.hosts import two_hosts
from tests.support.server import COMMANDS, free_port, wait_for

GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": 3, "ignore_eos": True}
# In seconds, and short, so that the tests of faults are.
TIMEOUT, LEASE = 3, 4


class Store(NamedTuple):
    address: str
    pid: int


@contextmanager
def store():
    address, dscli = f"127.0.0.1:{free_port()}", COMMANDS / "dscli"
    start = f"start -w --worker_address {address} --shared_memory_size_mb 512"
    start += f" --start_metastore_service true --metastore_address 127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.run, cwd=folder, text=True, stdout=subprocess.PIPE)
        said = run([dscli, *start.split()], stderr=subprocess.STDOUT, check=True).stdout
        pid = int(re.findall(r"PID: (\d+)", said)[-1])
        try:
            yield Store(address, pid)
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
                run([dscli, "stop", "--worker_address", address])


def _enter_network(name):
    with Path("/run/netns", name).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


class TransportSetup(NamedTuple):
    """What both engines need to be told of a transport."""

    extra: dict
    options: dict
    store: Store | None = None
    connector: str = "PitonConnector"

    def role(self, role, policy="recompute", **extra):
        own = {"timeout": TIMEOUT, "lease": LEASE} | self.extra | extra
        config = KVTransferConfig(
            kv_connector=self.connector,
            kv_role=role,
            kv_port=0,
            kv_load_failure_policy=policy,
            kv_connector_extra_config=own,
        )
        return self.options | {"kv_transfer_config": config}


@contextmanager
def transport_setup(transport, alias=None, **settings):
    """An `alias` of the connector stands for the transport."""
    named = {"connector": alias} if alias else {}
    extra = settings if alias else settings | {"transport": transport}
    if transport == "mooncake":
        # Its engine listens on all interfaces.
        with two_hosts() as (host, _):
            yield TransportSetup(extra, {"prepare": partial(_enter_network, host.name)}, **named)
    elif transport == "datasystem":
        with store() as own:
            yield TransportSetup(extra | {"store": own.address}, {}, own, **named)
    else:
        yield TransportSetup(extra, {})


def with_transfer_params(params, **options):
    return SamplingParams(**GREEDY | options, extra_args={"kv_transfer_params": params})


class PDPair:
    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self.card = prefill.ask("fetch_engine_token")[0]

    def calls(self, prompts, **options):
        """As the proxy makes them. Each takes the options of `Cluster.generate`."""
        names = [{"transfer_id": secrets.token_hex(8)} for _ in prompts]
        remote = {"do_remote_prefill": True, "remote_engine_id": self.card}
        first = [
            with_transfer_params(n | {"do_remote_decode": True}, **options | {"max_tokens": 1})
            for n in names
        ]
        second = [with_transfer_params(name | remote, **options) for name in names]
        return (
            partial(self.prefill.generate, prompts, first, [0]),
            partial(self.decode.generate, prompts, second),
        )

    def generate_concurrently(self, prompts, **options):
        with ThreadPoolExecutor() as pool:
            _, outputs = pool.map(lambda call: call(), self.calls(prompts, **options))
        return outputs

    def generate_sequentially(self, prompts, **options):
        """As vllm-router calls them."""
        asked = with_transfer_params({"do_remote_decode": True}, **options | {"max_tokens": 1})
        answers = self.prefill.generate(prompts, [asked])
        return self.decode.generate(
            prompts, [with_transfer_params(a.kv_transfer_params, **options) for a in answers]
        )

    def wait_until_drained(self):
        for side in (self.prefill, self.decode):
            wait_for(lambda side=side: side.metric("kv_cache_usage_perc") == 0, LEASE + TIMEOUT + 5)


@contextmanager
def pd_pair(model, over, prefill=(), decode=(), policy="recompute", start=cluster, **both):
    with ExitStack() as stack:
        sides = (
            over.role("kv_producer") | dict(prefill),
            over.role("kv_consumer", policy) | dict(decode),
        )
        yield PDPair(*(stack.enter_context(start(model, **both | own)) for own in sides))
