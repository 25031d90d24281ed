"""Two prefill and two decode servers behind the proxy, which are restarted, killed and frozen."""

import asyncio
import json
import os
import signal
import statistics
import time
from contextlib import ExitStack, contextmanager

import aiohttp
import transformers
from prometheus_client.parser import text_string_to_metric_families

from tests.soak import fleet_clients
from tests.soak.fleet_clients import MODEL, Clients
from tests.support.engines import SMOL
from tests.support.server import COMMANDS, Server, free_port, running, wait_for

FLAGS = (
    "--dtype=float32 --max-model-len=512 --max-num-seqs=12 --max-num-batched-tokens=128 "
    "--block-size=32 --kv-cache-memory-bytes=16M --shutdown-timeout=60"
)
# Seconds. A freeze must end a server's streams within the proxy's timeout and a health check. For a
# frozen engine, that starts when its server has noticed.
FROZEN_TIMEOUT, FREEZE_BOUND, NOTICE_BOUND = 30, 45, 30
# Less than a leak of one small object for each request.
MAX_BYTES_PER_REQUEST = 50


def write_model(folder):
    """Write a tiny random model with a real tokenizer, so that servers start and answer quickly."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=512,
        # Large weights make every token depend on the whole prompt.
        initializer_range=0.3,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Member:
    """A `vllm serve` that starts again on the same port. Its answers carry its name as `model`."""

    def __init__(self, role, number, model, logs):
        self.role, self.name, self.port = role, f"{role}-{number}", free_port()
        self.url, self._logs, self._starts = f"http://127.0.0.1:{self.port}", logs, 0
        kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
        # `kv_load_failure_policy` stays at vLLM's default, which fails the request.
        transfer = {"kv_connector": "PitonConnector", "kv_role": kv_role, "kv_port": 0}
        self._command = [COMMANDS / "vllm", "serve", model, *FLAGS.split()]
        self._command += "--host=127.0.0.1", f"--port={self.port}"
        self._command += "--served-model-name", self.name, MODEL
        self._command += "--kv-transfer-config", json.dumps(transfer)
        self._stack = ExitStack()

    def start(self):
        self.close()
        self._starts += 1
        log = self._logs / f"{self.name}.{self._starts}.log"
        process = self._stack.enter_context(running(self._command, log, OMP_NUM_THREADS="1"))
        self.server = Server(process, self.port, log)

    def close(self):
        self._stack.close()

    def signal_all(self, number):
        os.killpg(self.server.process.pid, number)


@contextmanager
def running_fleet(logs):
    """Yield the proxy, and the prefill and then the decode servers."""
    model = write_model(logs / "model")
    with ExitStack() as stack:
        members = [Member(role, n, model, logs) for role in ("prefill", "decode") for n in (1, 2)]
        for member in members:
            stack.callback(member.close)
            member.start()
        for member in members:
            wait_for(member.server.is_up, 900)
        port, log = free_port(), logs / "proxy.log"
        command = [COMMANDS / "piton", "proxy", f"--port={port}"]
        command += f"--frozen-timeout={FROZEN_TIMEOUT}", *(f"--{x.role}={x.url}" for x in members)
        proxy = Server(stack.enter_context(running(command, log)), port, log)
        wait_for(proxy.is_up)
        yield proxy, members


async def until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not await condition():
        assert time.monotonic() < deadline, f"{what} took more than {seconds} s"
        await asyncio.sleep(0.2)


class Soak:
    """Does one thing after another to the servers, while the clients check every answer."""

    def __init__(self, session, proxy, members, clients):
        self._session, self._proxy, self._members, self._clients = session, proxy, members, clients
        # The number of requests so far, and the proxy's private memory then.
        self.memory = []

    async def total(self, url, name, /, **labels):
        async with self._session.get(f"{url}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = (x for family in families for x in family.samples if x.name == name)
        return sum(x.value for x in samples if labels.items() <= x.labels.items())

    async def _until_state(self, member, state, seconds):
        async def has_state():
            assert state != "up" or member.server.process.poll() is None, member.server.log
            labels = {"url": member.url, "state": state}
            return await self.total(self._proxy.url, "piton_proxy_server_state", **labels)

        await until(has_state, seconds, f"{member.name} becoming {state}")

    async def _until_serving(self, member):
        """Wait until a server is up and has finished new requests."""
        await self._until_state(member, "up", 600)
        name = "vllm:request_success_total"
        before = await self.total(member.url, name, finished_reason="length")

        async def has_served():
            return await self.total(member.url, name, finished_reason="length") >= before + 5

        await until(has_served, 120, f"{member.name} getting requests")

    async def _until_busy(self, member):
        if member.role == "decode":
            return await self._clients.long_stream_on(member.name)

        async def has_load():
            return await self.total(self._proxy.url, "piton_proxy_server_load", url=member.url)

        return await until(has_load, 120, f"{member.name} having a request")

    async def restart(self, member):
        await self._until_busy(member)
        member.server.process.terminate()
        assert await asyncio.to_thread(member.server.process.wait, 90) == 0
        await self._until_state(member, "down", 10)
        member.start()
        await self._until_serving(member)

    async def kill(self, *members):
        for member in members:
            await self._until_busy(member)
            self._clients.victim = member.name
            member.signal_all(signal.SIGKILL)
        for member in members:
            await self._until_state(member, "down", 10)
        await self._until_streams_end(10)
        for member in members:
            member.start()
        await asyncio.gather(*map(self._until_serving, members))

    async def freeze(self, *members, engine_only):
        """Stop a server's engine, which its `/health` reports, or all of it, which is silence."""
        stopped = []
        for member in members:
            processes = [member.server.engine()] if engine_only else member.server.processes()
            await self._until_busy(member)
            self._clients.victim = member.name
            for process in processes:
                process.suspend()
            stopped += processes
        began = time.monotonic()
        await self._until_streams_end(FREEZE_BOUND + NOTICE_BOUND * engine_only)
        print(f"  The streams ended after {time.monotonic() - began:.1f} s", flush=True)
        await asyncio.gather(*(self._until_state(x, "frozen", FREEZE_BOUND) for x in members))
        for process in stopped:
            process.resume()
        await asyncio.gather(*map(self._until_serving, members))

    async def _until_streams_end(self, seconds):
        """Wait for the victim's streams to end. After that, no request may fail."""

        async def have_ended():
            return not self._clients.open_streams[self._clients.victim]

        await asyncio.sleep(1)
        await until(have_ended, seconds, "ending the open streams")
        self._clients.victim = None

    async def run(self, seconds):
        began, (prefill_1, prefill_2, decode_1, decode_2) = time.monotonic(), self._members
        for member in self._members:
            await self._step(f"Restart {member.name}", self.restart(member))
        faults = {
            "Kill prefill-1 and decode-1": lambda: self.kill(prefill_1, decode_1),
            "Freeze the engines of prefill-2 and decode-2": lambda: self.freeze(
                prefill_2, decode_2, engine_only=True
            ),
            "Freeze prefill-1 and decode-1": lambda: self.freeze(
                prefill_1, decode_1, engine_only=False
            ),
        }
        for name, fault in faults.items():
            tally = await self._step(name, fault())
            assert tally["cut"], "no stream was open on the server"
        await self._step("Steady load", asyncio.sleep(max(20, began + seconds - time.monotonic())))

    async def _step(self, name, action):
        began, before = time.monotonic(), self._clients.tally.copy()
        await action
        tally, took = self._clients.tally - before, time.monotonic() - began
        memory = f"the proxy holds {self.memory[-1][1] >> 10} KiB"
        print(f"{name}: {took:.0f} s, {dict(sorted(tally.items()))}, {memory}", flush=True)
        return tally

    async def sample_memory(self):
        while True:
            memory = self._proxy.process.memory_info()
            self.memory.append((self._clients.tally.total(), memory.rss - memory.shared))
            await asyncio.sleep(1)

    async def check_idle(self):
        """Check that no KV block and no body is left, and that the KV cache did travel."""

        async def is_idle():
            gauges = [(x.url, "vllm:kv_cache_usage_perc") for x in self._members]
            gauges += [
                (self._proxy.url, f"piton_proxy_{x}") for x in ("server_load", "open_body_bytes")
            ]
            return not any([await self.total(*gauge) for gauge in gauges])

        await until(is_idle, 60, "freeing every KV block")
        loads = [
            await self.total(x.url, "vllm:piton_transfer_seconds_count") for x in self._members
        ]
        retries = await self.total(self._proxy.url, "piton_proxy_retries_total")
        print(
            f"{retries:g} retries, and {sum(loads):g} KV transfers since the servers' last starts"
        )
        assert all(loads[2:]) and "Traceback" not in self._proxy.log.read_text()


def assert_level(memory):
    """Fail if the proxy's memory grows with the requests after the first third, its warm-up."""
    warm = [sample for sample in memory if sample[0] >= memory[-1][0] / 3]
    slope = statistics.linear_regression(*zip(*warm, strict=True)).slope
    (first, before), (last, after) = warm[0], warm[-1]
    print(
        f"The proxy from request {first} to {last}: {before >> 10} to {after >> 10} KiB,", end=" "
    )
    print(f"{slope:.0f} bytes a request")
    assert slope <= MAX_BYTES_PER_REQUEST


async def _soak(proxy, members, seconds):
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(fleet_clients.TIMEOUT)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        clients = Clients(
            session, proxy.url, await fleet_clients.cases_from(session, members[-1].url)
        )
        soak = Soak(session, proxy, members, clients)
        async with asyncio.TaskGroup() as group:
            sampler = group.create_task(soak.sample_memory())
            group.create_task(clients.run())
            await soak.run(seconds)
            clients.stop()
            sampler.cancel()
        print(f"In all: {dict(sorted(clients.tally.items()))}")
        await soak.check_idle()
    proxy.log.with_name("memory.json").write_text(json.dumps(soak.memory))
    assert_level(soak.memory)


def run(logs, minutes):
    """Run every fault once, and then keep up the load until `minutes` have passed."""
    logs.mkdir(parents=True, exist_ok=True)
    with running_fleet(logs) as (proxy, members):
        asyncio.run(_soak(proxy, members, 60 * minutes))
        proxy.process.terminate()
        assert proxy.process.wait(10) == 0
