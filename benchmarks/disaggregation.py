"""Measure P/D disaggregation with one core for each server, against one server with one core.

The benchmark runs in its own network namespace, where `tc` limits only the KV transfer's port.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import pairwise
from statistics import median

import httpx

from benchmarks.engines import BUILD_DIR, MODELS, NO_DRAFTS, PITON, download, installation
from benchmarks.speed import new_samples

LINK_BYTES_PER_SECOND = 40_000_000
# The prompts that arrive while a stream's inter-token latency is measured.
PROMPT_LEN, NUM_ARRIVALS = 1500, 2
# The prompt lengths to try for the time to first token. The last is near the model's limit.
LENGTHS = 1500, 3000, 4500, 6000, 7500
# Ports.
SINGLE, PREFILL, DECODE, PROXY, TRANSFER = 8001, 8002, 8003, 8004, 14579
_BIN_DIR, _ENVIRONMENT = installation(PITON)
_rng, _client = random.Random(0), httpx.Client(timeout=600, trust_env=False)


def _slow_the_link() -> None:
    for command in (
        "ip link set lo up",
        "tc qdisc add dev lo root handle 1: htb",
        f"tc class add dev lo parent 1: classid 1:1 htb rate {LINK_BYTES_PER_SECOND}bps "
        "quantum 65536",
        f"tc filter add dev lo parent 1: u32 match ip sport {TRANSFER} 0xffff flowid 1:1",
    ):
        subprocess.run(command.split(), check=True)


@contextmanager
def _started(port: int, core: int, *command: str) -> Iterator[None]:
    with (
        (BUILD_DIR / "bench" / f"split-{port}.log").open("w") as log,
        subprocess.Popen(
            [_BIN_DIR / command[0], *command[1:], "--host=127.0.0.1", f"--port={port}"],
            stdout=log,
            stderr=log,
            env=_ENVIRONMENT,
            preexec_fn=lambda: os.sched_setaffinity(0, [core]),
        ) as process,
    ):
        try:
            while process.poll() is None and not _is_up(port):
                time.sleep(1)
            yield
        finally:
            process.terminate()


def _is_up(port: int) -> bool:
    with suppress(httpx.TransportError):
        return _client.get(f"http://127.0.0.1:{port}/health").is_success
    return False


def _server(port: int, core: int, role: str | None = None) -> AbstractContextManager[None]:
    flags = [
        "--served-model-name=model",
        "--dtype=float32",
        "--quantization=int8",
        "--kv-cache-memory-bytes=1G",
        f"--additional-config={json.dumps(NO_DRAFTS)}",
    ]
    if role:
        transfer = {"kv_connector": "PitonConnector", "kv_role": role}
        flags.append(f"--kv-transfer-config={json.dumps(transfer)}")
    return _started(port, core, "vllm", "serve", download(MODELS["135M"]), *flags)


def _body(prompt_len: int, output_len: int = 1) -> dict:
    prompt = _rng.choices(range(100, 49000), k=prompt_len)
    return {"model": "model", "prompt": prompt, "max_tokens": output_len, "ignore_eos": True}


def _post(port: int, body: dict) -> dict:
    return (
        _client.post(f"http://127.0.0.1:{port}/v1/completions", json=body).raise_for_status().json()
    )


def _seconds(port: int, body: dict) -> float:
    start = time.perf_counter()
    _post(port, body)
    return time.perf_counter() - start


def _sequential_seconds(prompt_len: int) -> tuple[float, float]:
    """Time a prefill, and then a KV transfer that starts only once the prefill has ended."""
    body, start = _body(prompt_len), time.perf_counter()
    response = _post(PREFILL, body | {"kv_transfer_params": {"do_remote_decode": True}})
    prefill = time.perf_counter() - start
    return prefill, _seconds(DECODE, body | {"kv_transfer_params": response["kv_transfer_params"]})


def _balanced_length() -> int:
    """Return the shortest prompt length whose transfer takes about half as long as its prefill."""
    for prompt_len in LENGTHS:
        prefill, transfer = _sequential_seconds(prompt_len)
        if transfer < 0.55 * prefill:
            break
    return prompt_len


def _inter_token_latencies(port: int) -> tuple[float, float, float]:
    """Return a stream's median and worst latency alone, and its worst while prompts arrive."""
    num_alone, token_times, arriving = 100, [], None
    url, body = f"http://127.0.0.1:{port}/v1/completions", _body(32, 4000) | {"stream": True}
    with ThreadPoolExecutor() as pool, _client.stream("POST", url, json=body) as stream:
        for _ in filter(None, stream.iter_lines()):
            token_times.append(time.perf_counter())
            if len(token_times) == num_alone + 1:
                arriving = pool.submit(
                    lambda: [_post(port, _body(PROMPT_LEN)) for _ in range(NUM_ARRIVALS)]
                )
            if arriving and arriving.done():
                break
    assert arriving.result()
    gaps = [later - earlier for earlier, later in pairwise(token_times)]
    return median(gaps[:num_alone]), max(gaps[:num_alone]), max(gaps[num_alone:])


def _measure_in_namespace(rounds: int) -> dict:
    _slow_the_link()
    figures, (first, second, *_) = new_samples(), sorted(os.sched_getaffinity(0))
    urls = (
        f"--{side}=http://127.0.0.1:{port}"
        for side, port in (("prefill", PREFILL), ("decode", DECODE))
    )
    with ExitStack() as stack:
        stack.enter_context(_server(SINGLE, first))
        stack.enter_context(_server(PREFILL, first, "kv_producer"))
        stack.enter_context(_server(DECODE, second, "kv_consumer"))
        stack.enter_context(_started(PROXY, second, "piton", "proxy", *urls))
        for port in (SINGLE, PROXY):
            _post(port, _body(PROMPT_LEN, 4))
        figures["prompt"]["tokens"].append(prompt_len := _balanced_length())
        for _ in range(2 * rounds):
            figures["first token"]["single"].append(_seconds(SINGLE, _body(prompt_len)))
            figures["first token"]["by layer"].append(_seconds(PROXY, _body(prompt_len)))
            prefill, transfer = _sequential_seconds(prompt_len)
            figures["first token"]["whole"].append(prefill + transfer)
            figures["first token"]["transfer"].append(transfer)
        for _ in range(rounds):
            for name, port in (("single", SINGLE), ("split", PROXY)):
                for kind, gap in zip(
                    ("idle", "worst idle", "worst"), _inter_token_latencies(port), strict=True
                ):
                    figures[name][kind].append(gap)
    return figures


def measure(rounds: int) -> dict:
    """Run the benchmark in a new network namespace, and return its times in seconds."""
    download(MODELS["135M"])
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", __name__, str(rounds)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    return json.loads(
        subprocess.run(command, env=offline, check=True, stdout=subprocess.PIPE).stdout
    )


if __name__ == "__main__":
    print(json.dumps(_measure_in_namespace(int(sys.argv[1]))))
