"""The engines that Piton races, each in its fastest setting for a width of weights."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.engines import (
    BASELINES_DIR,
    BUILD_DIR,
    IK_LLAMA_CPP,
    LLAMA_CPP,
    OPENVINO,
    THREADS,
    VLLM_CPU,
    ZENTORCH,
    Engine,
    download,
    installation,
    start_client,
    vllm_engine,
)
from benchmarks.llama_cpp import LlamaCpp, gguf
from benchmarks.llama_server import llama_server
from benchmarks.speed import warm_up

# Starts an engine that has `Engine`'s `rate` and `long_rates`, or its `chat_rate`.
Start = Callable[[], AbstractContextManager[Any]]

# By the bits of a weight.
_GGUF_TYPES = {16: "bf16", 8: "Q8_0", 4: "Q4_0"}
_SCHEMES = {8: "W8A8", 4: "W4A16"}
_EXPORTS = {16: ("fp16",), 8: ("int8",), 4: ("int4", "--sym", "--ratio=1", "--group-size=128")}

_NGRAM = {"method": "ngram", "num_speculative_tokens": 8, "prompt_lookup_min": 3}
_SERVER_FLAGS = {LLAMA_CPP: (), IK_LLAMA_CPP: ("-rtr",)}
# Of their kinds of lookup, this edits fastest, and costs a chat nothing.
_SERVER_LOOKUPS = "--spec-type", "ngram-simple"


def _written(name: str, command: list[object], environment: dict[str, str]) -> str:
    """Return the folder `name`, which `command` writes on first use as its last argument."""
    folder = BASELINES_DIR / name
    if not folder.exists():
        unfinished = f"{folder}.part"
        subprocess.run([*map(str, command), unfinished], env=environment, check=True)
        Path(unfinished).rename(folder)
    return str(folder)


@contextmanager
def _vllm(name: str, model: str, bits: int, **options: object) -> Iterator[Engine]:
    if scheme := _SCHEMES.get(bits):
        command = [sys.executable, Path(__file__).with_name("compress.py"), download(model), scheme]
        tools = {"PYTHONPATH": str(BUILD_DIR / "tools/compressor"), "PYTHONSAFEPATH": "1"}
        model = _written(f"{Path(model).name}-{scheme}", command, os.environ | tools)
    with vllm_engine(name, model, options=options) as engine:
        warm_up(engine)
        yield engine


@contextmanager
def _openvino(model: str, bits: int, lookups: bool = False) -> Iterator[Engine]:
    bin_dir, environment = installation(OPENVINO)
    command = [bin_dir / "optimum-cli", "export", "openvino", "--model", download(model)]
    command += "--task=text-generation-with-past", "--weight-format", *_EXPORTS[bits]
    folder = _written(f"{Path(model).name}-openvino-{bits}", command, environment)
    options = {"lookups": lookups, "INFERENCE_NUM_THREADS": THREADS}
    if bits < 16:
        # This is 10% to 20% faster than the default.
        options["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "128"
    with start_client(OPENVINO, "openvino_client.py", folder, options) as engine:
        warm_up(engine)
        yield engine


def _llama_bench(name: str, model: str, bits: int) -> AbstractContextManager[LlamaCpp]:
    return nullcontext(LlamaCpp(model, _GGUF_TYPES[bits], name))


def _llama_server(name: str, model: str, *flags: str) -> AbstractContextManager[Any]:
    return llama_server(name, gguf(model), *_SERVER_FLAGS[name], *flags)


def for_workloads(model: str, bits: int) -> dict[str, Start]:
    """Return the peers for random prompts, with the likeliest winners first."""
    return {
        ZENTORCH: partial(_vllm, ZENTORCH, model, bits),
        IK_LLAMA_CPP: partial(_llama_bench, IK_LLAMA_CPP, model, bits),
        OPENVINO: partial(_openvino, model, bits),
        VLLM_CPU: partial(_vllm, VLLM_CPU, model, bits),
        LLAMA_CPP: partial(_llama_bench, LLAMA_CPP, model, bits),
    }


def for_chat(model: str) -> dict[str, Start]:
    """Return the peers in bfloat16: each as it is, and with its own lookups in the context."""
    peers: dict[str, Start] = {}
    for name in IK_LLAMA_CPP, LLAMA_CPP:
        peers[f"{name}, lookups"] = partial(_llama_server, name, model, *_SERVER_LOOKUPS)
        peers[name] = partial(_llama_server, name, model)
    peers[f"{OPENVINO}, lookups"] = partial(_openvino, model, 16, lookups=True)
    peers[OPENVINO] = partial(_openvino, model, 16)
    for name in ZENTORCH, VLLM_CPU:
        start = partial(_vllm, name, model, 16, disable_log_stats=False)
        peers |= {f"{name}, lookups": partial(start, speculative_config=_NGRAM), name: start}
    return peers
