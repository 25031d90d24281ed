"""P/D disaggregation for tests: a prefill and a decode engine, joined by a real KV transport."""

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
# In seconds. Both are short, to keep the fault tests fast.
TIMEOUT, LEASE = 3, 4


class Store(NamedTuple):
    """A running openYuanrong worker or Mooncake master."""

    address: str
    pid: int


@contextmanager
def running_store():
    """Start an openYuanrong worker on loopback, and stop it afterwards."""
    address, dscli = f"127.0.0.1:{free_port()}", COMMANDS / "dscli"
    start = f"start -w --worker_address {address} --shared_memory_size_mb 512"
    start += f" --start_metastore_service true --metastore_address 127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.run, cwd=folder, text=True, stdout=subprocess.PIPE)
        output = run([dscli, *start.split()], stderr=subprocess.STDOUT, check=True).stdout
        pid = int(re.findall(r"PID: (\d+)", output)[-1])
        try:
            yield Store(address, pid)
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
                run([dscli, "stop", "--worker_address", address])


def enter_network(name):
    with Path("/run/netns", name).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


class TransportSetup(NamedTuple):
    """A KV transport's `kv_connector_extra_config`, and the engine options that it needs."""

    extra: dict
    options: dict
    store: Store | None = None
    connector: str = "PitonConnector"

    def role(self, role, policy="recompute", **extra):
        """Return the engine options for a `kv_role`, with `policy` as `kv_load_failure_policy`."""
        extra_config = {"timeout": TIMEOUT, "lease": LEASE} | self.extra | extra
        config = KVTransferConfig(
            kv_connector=self.connector,
            kv_role=role,
            kv_port=0,
            kv_load_failure_policy=policy,
            kv_connector_extra_config=extra_config,
        )
        return self.options | {"kv_transfer_config": config}


@contextmanager
def transport_setup(transport, alias=None, **settings):
    """Start what a KV transport needs. With `alias`, that connector name selects the transport."""
    connector = {"connector": alias} if alias else {}
    extra = settings if alias else settings | {"transport": transport}
    if transport == "mooncake":
        # Mooncake listens on all interfaces, so it runs in a network namespace.
        with two_hosts() as (host, _):
            yield TransportSetup(extra, {"prepare": partial(enter_network, host.name)}, **connector)
    elif transport == "datasystem":
        with running_store() as store:
            yield TransportSetup(extra | {"store": store.address}, {}, store, **connector)
    else:
        yield TransportSetup(extra, {})


def with_transfer_params(params, **options):
    """Return greedy `SamplingParams` that carry `params` as `kv_transfer_params`."""
    return SamplingParams(**GREEDY | options, extra_args={"kv_transfer_params": params})


class PDPair:
    """A prefill cluster and a decode cluster, called as a router would call them."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self.engine_token = prefill.ask("fetch_engine_token")[0]

    def calls(self, prompts, **options):
        """Return the prefill call and the decode call that `piton proxy` would make.

        Both take the options of `Cluster.generate`.
        """
        transfer_ids = [{"transfer_id": secrets.token_hex(8)} for _ in prompts]
        remote = {"do_remote_prefill": True, "remote_engine_id": self.engine_token}
        prefill_params = [
            with_transfer_params(
                transfer_id | {"do_remote_decode": True}, **options | {"max_tokens": 1}
            )
            for transfer_id in transfer_ids
        ]
        decode_params = [
            with_transfer_params(transfer_id | remote, **options) for transfer_id in transfer_ids
        ]
        return (
            partial(self.prefill.generate, prompts, prefill_params, [0]),
            partial(self.decode.generate, prompts, decode_params),
        )

    def generate_concurrently(self, prompts, **options):
        """Call both sides at the same time, as `piton proxy` does, and return decode's outputs."""
        with ThreadPoolExecutor() as pool:
            _, outputs = pool.map(lambda call: call(), self.calls(prompts, **options))
        return outputs

    def generate_sequentially(self, prompts, **options):
        """Call prefill and then decode, as vllm-router does, and return decode's outputs."""
        params = with_transfer_params({"do_remote_decode": True}, **options | {"max_tokens": 1})
        outputs = self.prefill.generate(prompts, [params])
        return self.decode.generate(
            prompts, [with_transfer_params(x.kv_transfer_params, **options) for x in outputs]
        )

    def wait_until_drained(self):
        """Wait until both sides have freed all their KV cache blocks."""
        for side in (self.prefill, self.decode):
            wait_for(lambda side=side: side.metric("kv_cache_usage_perc") == 0, LEASE + TIMEOUT + 5)


@contextmanager
def pd_pair(model, setup, prefill=(), decode=(), policy="recompute", start=cluster, **common):
    """Start a `PDPair`. `prefill` and `decode` are options for one side, and `common` for both."""
    with ExitStack() as stack:
        sides = (
            setup.role("kv_producer") | dict(prefill),
            setup.role("kv_consumer", policy) | dict(decode),
        )
        yield PDPair(*(stack.enter_context(start(model, **common | side)) for side in sides))
