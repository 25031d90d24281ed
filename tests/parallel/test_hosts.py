"""Real multi-rank servers: multi-node launch on two hosts, Ray, and the loss of a rank."""

import json
import re
import secrets
import stat
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.checkpoints import random_prompts
from tests.support.hosts import two_hosts
from tests.support.oracle import FLOAT32_BOUND, Oracle
from tests.support.server import COMMANDS, running, serve, serve_command, wait_for

full = pytest.mark.full
FLAGS = (
    *("--skip-tokenizer-init", "--dtype=float32", "--block-size=32", "--max-model-len=512"),
    *("--max-num-batched-tokens=50", "--max-num-seqs=8", "--kv-cache-memory-bytes=16M"),
)
EXPERTS = "--tensor-parallel-size=2", "--enable-expert-parallel"


@pytest.fixture
def hosts():
    with two_hosts() as both:
        yield both


def completion(model, prompts, **options):
    return {"model": model, "prompt": prompts, "temperature": 0, "ignore_eos": True, **options}


def assert_agrees(server, model):
    prompts, oracle = random_prompts(1, 31, 101, 150), Oracle(model)
    body = completion(model, prompts, max_tokens=8, logprobs=0, return_tokens_as_token_ids=True)
    answer = server.http.post(f"{server.url}/v1/completions", json=body).raise_for_status().json()
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        tokens = [int(token.partition(":")[2]) for token in choice["logprobs"]["tokens"]]
        best = oracle.logits([*prompt, *tokens])[len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist() and len(tokens) == 8
        logprobs = torch.tensor(choice["logprobs"]["token_logprobs"])
        assert (logprobs - best.values).abs().max() < FLOAT32_BOUND


def ranks_on(host):
    processes = map(psutil.Process, host.processes())
    titles = ("VLLM::Worker", "ray::RayWorkerProc")
    return [process for process in processes if "".join(process.cmdline()).startswith(titles)]


def assert_a_stream_fails_without(rank, server, model):
    """Kill `rank` during a streamed completion, expect an error, and return when it died."""
    body = completion(model, [5], max_tokens=500, n=8, temperature=1, stream=True)
    with server.http.stream("POST", f"{server.url}/v1/completions", json=body) as stream:
        lines = filter(None, stream.iter_lines())
        next(lines)
        rank.kill()
        start = time.monotonic()
        *_, last, end = lines
    assert "error" in json.loads(last.removeprefix("data: ")) and end == "data: [DONE]"
    return start


def assert_all_ranks_exit_without(rank, server, model, hosts):
    """Kill `rank`, and check that all processes exit within 30 s and leave /dev/shm empty."""
    start = assert_a_stream_fails_without(rank, server, model)
    wait_for(lambda: not any(host.processes() for host in hosts), 30)
    assert time.monotonic() - start < 30
    assert [list(host.shared_memory.iterdir()) for host in hosts] == [[]] * len(hosts)


def launched(stack, hosts, model, flags, folder):
    """Start a server on both hosts with vLLM's `--nnodes` launch, and return the leader's."""
    leader, follower = hosts
    flags = *FLAGS, *flags, "--nnodes=2", f"--master-addr={leader.address}"
    command, _ = serve_command(model, *flags, "--node-rank=1", "--headless")
    log = folder / "follower.log"
    stack.enter_context(running([*follower.within, *command], log, **follower.environment))
    log, flags = folder / "leader.log", (*flags, "--api-server-count=1")
    return stack.enter_context(
        serve(model, *flags, log=log, within=leader.within, **leader.environment)
    )


@full
@pytest.mark.parametrize(
    "flags",
    [
        (*EXPERTS, "--data-parallel-size=2"),
        (*EXPERTS, '--additional-config={"enable_flashcomm1": true}'),
        ("--pipeline-parallel-size=2",),
    ],
    ids=["data", "tensor", "pipeline"],
)
def test_vllms_launch_serves_on_two_hosts_until_a_rank_is_killed(tiny, hosts, tmp_path, flags):
    with ExitStack() as stack:
        server = launched(stack, hosts, model := tiny("deepseek_v3"), flags, tmp_path)
        assert_agrees(server, model)
        assert len(ranks_on(hosts[0])) == len(ranks_on(hosts[1])) > 0
        assert_all_ranks_exit_without(ranks_on(hosts[1])[-1], server, model, hosts)


@full
def test_an_idle_server_notices_a_lost_host(tiny, hosts, tmp_path):
    with ExitStack() as stack:
        launched(stack, hosts, tiny("llama"), ["--tensor-parallel-size=2"], tmp_path)
        subprocess.run(["ip", "-n", hosts[1].name, "link", "set", "cable", "down"], check=True)
        wait_for(lambda: not any(host.processes() for host in hosts), 45)


@full
@pytest.mark.parametrize(
    "layout",
    [
        ("--tensor-parallel-size=2", "--distributed-executor-backend=ray"),
        ("-dp=2", "--data-parallel-size-local=1", "--data-parallel-backend=ray", "-asc=1"),
    ],
    ids=["tensor", "data"],
)
def test_ray_serves_on_two_hosts(tiny, hosts, tmp_path, layout):
    head, model = hosts[0], tiny("deepseek_v3")
    address, secret = f"{head.address}:6379", {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with ExitStack() as stack:
        # Ray's Unix sockets need short paths.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
        for host in hosts:
            head_flags = ("--head", f"--temp-dir={folder}", "--include-dashboard=false")
            command = [
                *(COMMANDS / "ray", "start", "--block", "--disable-usage-stats", "--num-cpus=2"),
                *(f"--node-ip-address={host.address}", "--object-store-memory=100000000"),
                *(head_flags if host is head else [f"--address={address}"]),
            ]
            log = tmp_path / f"{host.name}.log"
            stack.enter_context(
                running([*host.within, *command], log, **host.environment, **secret)
            )
            wait_for(lambda log=log: re.search("Ray runtime started|Error", log.read_text()))
            assert "Ray runtime started" in log.read_text()
        flags = *FLAGS, *layout, "--enable-expert-parallel"
        variables = head.environment | secret | {"RAY_ADDRESS": address}
        log = tmp_path / "server.log"
        with serve(model, *flags, log=log, within=head.within, **variables) as server:
            assert_agrees(server, model)
            assert [len(ranks_on(host)) for host in hosts] == [1, 1]
            start = assert_a_stream_fails_without(ranks_on(hosts[1])[0], server, model)
            wait_for(lambda: server.process.poll() is not None and not ranks_on(head), 30)
            assert time.monotonic() - start < 30


@full
def test_shared_memory_is_private_and_is_removed_after_a_rank_is_killed(tiny, hosts, tmp_path):
    host, model, log = hosts[0], tiny("llama"), tmp_path / "server.log"
    flags = *FLAGS, "--tensor-parallel-size=2"
    with serve(model, *flags, log=log, within=host.within, **host.environment) as server:
        files = (fd for rank in ranks_on(host) for fd in Path(f"/proc/{rank.pid}/fd").iterdir())
        links = [fd for fd in files if "piton-link" in str(fd.readlink())]
        modes = {
            stat.S_IMODE(path.stat().st_mode) for path in (*links, *host.shared_memory.iterdir())
        }
        assert len(links) >= 2 and modes == {0o600}
        assert_all_ranks_exit_without(ranks_on(host)[-1], server, model, [host])


@full
def test_a_small_dev_shm_gives_a_clear_message(tiny):
    command, _ = serve_command(tiny("llama"), *FLAGS, "--tensor-parallel-size=2")
    script = 'mount -t tmpfs -o size=64M tmpfs /dev/shm && exec "$@"'
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "-", *command], capture_output=True, text=True
    )
    assert result.returncode and "Traceback" not in result.stderr
    assert "in /dev/shm, which has 64.0 MiB free. Enlarge it" in result.stderr.splitlines()[-1]
