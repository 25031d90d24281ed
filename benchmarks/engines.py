"""Piton and vLLM's CPU back end behind one question: how many tokens a second on this work?"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from vllm_piton.devices.host import Host

BUILD_DIR = Path(__file__).parents[1] / "build"
BASELINES_DIR = BUILD_DIR / "peers"
THREADS = Host().threads()

PITON, VLLM_CPU, LLAMA_CPP = "Piton", "vLLM's CPU back end", "llama.cpp"

SMOL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
MODELS = SMOL | {"granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
# llama.cpp's counterpart of each type of weights.
GGUF_TYPES = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_0"}


@dataclass(frozen=True)
class Workload:
    num_requests: int
    prompt_len: int
    output_len: int
    sampling: Mapping[str, float] = field(default_factory=lambda: {"temperature": 0})
    # The folder of a LoRA adapter.
    adapter: str | None = None

    @property
    def num_tokens(self) -> int:
        return self.num_requests * (self.prompt_len + self.output_len)


class Chat(NamedTuple):
    """Requests that arrive together. They are greedy unless `sampling` says otherwise."""

    messages: Sequence[str]
    sampling: Mapping[str, object]


class ChatResult(NamedTuple):
    tokens: list[list[int]]
    seconds: float
    # From when every request has its first token.
    decode_seconds: float
    drafted: int
    accepted: int


def download(model: str) -> str:
    return snapshot_download(model, allow_patterns=["*.json", "*.txt", "model*.safetensors"])


def installation(name: str) -> tuple[Path, dict[str, str]]:
    """The folder of an engine's commands, and the environment that it runs best in."""
    environment = os.environ | {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if name == PITON:
        return Path(sys.executable).parent, environment | {"PITON_DEVICE": "cpu"}
    commands = BASELINES_DIR / "vllm-cpu/bin"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:THREADS]))
    openmp = ":".join(map(str, (BASELINES_DIR / "vllm-cpu/lib").glob("libiomp5.so")))
    return commands, environment | {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": cores,
        "LD_PRELOAD": openmp,
        "PATH": f"{commands}:{os.environ['PATH']}",
    }


class VllmEngine:
    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log
        self._answer()

    def rate(self, work: Workload) -> float:
        return work.num_tokens / self._seconds(work, work.output_len)

    def chat(self, chat: Chat) -> ChatResult:
        print(json.dumps(chat._asdict()), file=self._process.stdin, flush=True)
        return ChatResult(*json.loads(self._answer()))

    def embedding_seconds(self, texts: list[str]) -> float:
        print(json.dumps({"texts": texts}), file=self._process.stdin, flush=True)
        return float(self._answer())

    def capture_seconds(self) -> float:
        return float(re.search(r"\(compilation: ([\d.]+) s", self._log.read_text())[1])

    def weight_bytes(self) -> list[float]:
        """Of each rank."""
        found = re.findall(r"Piton memory: weights ([\d.]+) ([GM])iB", self._log.read_text())
        return [float(count) * 2 ** {"G": 30, "M": 20}[unit] for count, unit in found]

    def long_rates(self, work: Workload) -> tuple[float, float]:
        """Of the prompt, and of decoding after it. The repeats find the prompt in the cache."""
        prefill = self._seconds(work, 1)
        first = self._seconds(work, 1, same_prompts=True)
        decode = self._seconds(work, 1 + work.output_len, same_prompts=True) - first
        return work.prompt_len / prefill, work.output_len / decode

    def _seconds(self, work: Workload, generated: int, same_prompts: bool = False) -> float:
        # vLLM needs one token to start from, and always gives one.
        request = vars(work) | {
            "prompt": work.prompt_len or 1,
            "generated": generated or 1,
            "same_prompts": same_prompts,
        }
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return float(self._answer())

    def _answer(self) -> str:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"The engine stopped. See {self._log}.")
        return line


@contextmanager
def vllm_engine(
    name: str,
    model: str,
    quantization: str | None = None,
    options: Mapping | None = None,
    **variables: str,
) -> Iterator[VllmEngine]:
    commands, environment = installation(name)
    given = ({"quantization": quantization} if quantization else {}) | dict(options or {})
    traits = re.findall(r"\w+", f"{commands.parent.name} {given} {list(variables)}")
    log = BUILD_DIR / "bench" / f"{'-'.join(traits)[:200]}.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [
                commands / "python",
                "-P",
                Path(__file__).with_name("vllm_client.py"),
                download(model),
                json.dumps(given),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment | variables,
            text=True,
        ) as process,
    ):
        yield VllmEngine(process, log)
