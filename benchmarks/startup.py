"""Measure how soon `vllm serve` is ready with and without the weight cache, and what it holds."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil

from benchmarks.engines import (
    BUILD_DIR,
    MODELS,
    NO_DRAFTS,
    PITON,
    download,
    installation,
    vllm_engine,
)
from benchmarks.speed import WORKLOADS, new_samples, warm_up

CACHE = BUILD_DIR / "bench/weight-cache"
# A size of SmolLM2, and its `--quantization`.
CASES = {"135M": ("135M", None), "1.7B, int4": ("1.7B", "int4")}
_UNCACHED = {"weight_cache_gib": 0}


def _is_ready(port: int) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False


@contextmanager
def _server(
    size: str, quantization: str | None, settings: dict
) -> Iterator[tuple[float, psutil.Popen]]:
    """Start a server, by default without drafts. Yield its start-up seconds and its process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    bin_dir, environment = installation(PITON)
    command = [bin_dir / "vllm", "serve", download(MODELS[size]), "--host=127.0.0.1"]
    command += [f"--port={port}", f"--additional-config={json.dumps(NO_DRAFTS | settings)}"]
    command += [f"--quantization={quantization}"] * bool(quantization)
    with (BUILD_DIR / "bench/startup.log").open("w") as log:
        start = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        try:
            while not _is_ready(port):
                assert process.poll() is None, "The server stopped. See build/bench/startup.log."
                time.sleep(0.05)
            yield time.perf_counter() - start, process
        finally:
            process.terminate()
            process.wait()


def _held_bytes(*servers: psutil.Popen) -> int:
    """Return the memory of the servers' processes, with each shared page counted once."""
    processes = (x for server in servers for x in (server, *server.children(recursive=True)))
    return sum(process.memory_full_info().pss for process in processes)


def _measure_first_starts(case: str, samples: dict[str, list[float]]) -> None:
    with _server(*CASES[case], _UNCACHED) as (seconds, _):
        samples["uncached"].append(seconds)
    with _server(*CASES[case], {}) as (seconds, first):
        samples["first"].append(seconds)
        samples["one server"].append(_held_bytes(first))
        with _server(*CASES[case], {}) as (_, second):
            samples["two servers"].append(_held_bytes(first, second))


def _measure_decode(case: str, samples: dict[str, list[float]], rounds: int) -> None:
    size, quantization = CASES[case]
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(
                vllm_engine(PITON, MODELS[size], quantization, {"additional_config": settings})
            )
            for name, settings in (("decode cached", {}), ("decode uncached", _UNCACHED))
        }
        for engine in engines.values():
            warm_up(engine)
        for _ in range(rounds):
            for name, engine in engines.items():
                samples[name].append(engine.rate(WORKLOADS["decode"]))


def measure(rounds: int) -> dict:
    """Return, for each of `CASES`, its start-up times, its idle memory and its decode rates."""
    samples, os.environ["PITON_WEIGHT_CACHE_DIR"] = new_samples(), str(CACHE)
    shutil.rmtree(CACHE, ignore_errors=True)
    for case in CASES:
        _measure_first_starts(case, samples[case])
    for _ in range(rounds):
        for case in CASES:
            with _server(*CASES[case], {}) as (seconds, _):
                samples[case]["second"].append(seconds)
    for case in CASES:
        _measure_decode(case, samples[case], 4 * rounds)
    return samples


def measure_drafting(rounds: int) -> dict:
    """Return the seconds of SmolLM2-1.7B's first and second start, "off" and by "default"."""
    samples, os.environ["PITON_WEIGHT_CACHE_DIR"] = new_samples(), str(CACHE)
    for name, setting in [("off", False), ("default", None)] * rounds:
        shutil.rmtree(CACHE, ignore_errors=True)
        for start in "First start", "Second start":
            with _server("1.7B", None, {"self_drafting": setting}) as (seconds, _):
                samples[start][name].append(seconds)
    shutil.rmtree(CACHE)
    return samples
