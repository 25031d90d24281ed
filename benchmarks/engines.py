"""Start an engine in a subprocess, and time workloads on it.

Also holds what all benchmarks share: the models, the engines' names and the build folders.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil
from huggingface_hub import snapshot_download

from vllm_piton.devices.host import Host

BUILD_DIR = Path(__file__).parents[1] / "build"
BASELINES_DIR = BUILD_DIR / "peers"
THREADS = Host().threads()

PITON, VLLM_CPU, LLAMA_CPP = "Piton", "vLLM's CPU back end", "llama.cpp"
IK_LLAMA_CPP, ZENTORCH, OPENVINO = "ik_llama.cpp", "zentorch", "OpenVINO"

SMOL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
MODELS = SMOL | {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "SmolLM3": "HuggingFaceTB/SmolLM3-3B",
}
# After a random prompt a model repeats itself, so drafts would make any figure meaningless.
NO_DRAFTS = {"self_drafting": False}


@dataclass(frozen=True)
class Workload:
    """A batch of requests with random prompts, which arrive together."""

    num_requests: int
    prompt_len: int
    output_len: int
    sampling: Mapping[str, float] = field(default_factory=lambda: {"temperature": 0})
    # The folder of a LoRA adapter.
    adapter: str | None = None

    @property
    def num_tokens(self) -> int:
        """The prompt and output tokens of all requests."""
        return self.num_requests * (self.prompt_len + self.output_len)


class Chat(NamedTuple):
    """Chat requests that arrive together. They are greedy unless `sampling` says otherwise."""

    messages: Sequence[str]
    sampling: Mapping[str, object]


class ChatResult(NamedTuple):
    """The output tokens of each request of a `Chat`, with its times and draft token counts."""

    tokens: list[list[int]]
    seconds: float
    # From the time when every request has its first token.
    decode_seconds: float
    drafted: int
    accepted: int

    @property
    def num_decoded(self) -> int:
        """The output tokens of all requests, without each one's first."""
        return sum(len(ids) - 1 for ids in self.tokens)


def download(model: str) -> str:
    """Fetch a model's config, tokenizer and safetensors weights, and return their folder.

    An absolute path stands for itself.
    """
    if Path(model).is_absolute():
        return model
    patterns = ["*.json", "*.txt", "*.jinja", "model*.safetensors"]
    return snapshot_download(model, allow_patterns=patterns)


def installation(name: str) -> tuple[Path, dict[str, str]]:
    """Return an engine's `bin` folder, and the environment variables that it runs best with."""
    environment = os.environ | {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if name == PITON:
        return Path(sys.executable).parent, environment | {"PITON_DEVICE": "cpu"}
    if name == OPENVINO:
        return BASELINES_DIR / "openvino/bin", environment | {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    if name == ZENTORCH:
        environment["PYTHONPATH"] = str(BASELINES_DIR / "zentorch")
    bin_dir = BASELINES_DIR / "vllm-cpu/bin"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:THREADS]))
    openmp = ":".join(map(str, (BASELINES_DIR / "vllm-cpu/lib").glob("libiomp5.so")))
    return bin_dir, environment | {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": cores,
        "LD_PRELOAD": openmp,
        "PATH": f"{bin_dir}:{os.environ['PATH']}",
    }


class Engine:
    """A running `*_client.py`, which takes one JSON request a line and replies with one line."""

    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log
        self._read_reply()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Keep all of the engine's processes off the cores."""
        client = psutil.Process(self._process.pid)
        with ExitStack() as stack:
            for process in client, *client.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
                    stack.callback(process.resume)
            yield

    def touch_kv_cache(self) -> None:
        """Give all of Piton's KV cache its memory, which it otherwise gets as it is first used.

        The engine must have been started with VLLM_ALLOW_INSECURE_SERIALIZATION=1.
        """
        print(json.dumps({"touch_kv_cache": True}), file=self._process.stdin, flush=True)
        self._read_reply()

    def rate(self, workload: Workload) -> float:
        """Run the workload, and return its prompt and output tokens per second."""
        return workload.num_tokens / self._seconds(workload, workload.output_len)

    def chat(self, chat: Chat) -> ChatResult:
        """Answer the messages as one batch, starting from an empty prefix cache."""
        print(json.dumps(chat._asdict()), file=self._process.stdin, flush=True)
        return ChatResult(*json.loads(self._read_reply()))

    def chat_rate(self, chat: Chat) -> float:
        """Answer the messages, and return the tokens per second after the first."""
        result = self.chat(chat)
        return result.num_decoded / result.decode_seconds

    def stream_gaps(self, prompt_len: int, num_prompts: int) -> tuple[float, float, float]:
        """Return a stream's median gap alone, its worst beside prompts, and those prompts' time."""
        request = {"beside_stream": [prompt_len] * num_prompts}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return tuple(json.loads(self._read_reply()))

    def embedding_seconds(self, texts: list[str]) -> float:
        """Return the time that it takes to embed the texts."""
        print(json.dumps({"texts": texts}), file=self._process.stdin, flush=True)
        return float(self._read_reply())

    def weight_bytes(self) -> list[float]:
        """Return the size of each rank's weights, from the engine's log."""
        sizes = re.findall(r"Piton memory: weights ([\d.]+) ([GM])iB", self._log.read_text())
        return [float(count) * 2 ** {"G": 30, "M": 20}[unit] for count, unit in sizes]

    def long_rates(self, workload: Workload) -> tuple[float, float]:
        """Return the tokens per second of a long prefill, and of the decode after it.

        The decode is timed on repeats of the prompt, which hit the prefix cache.
        """
        prefill = self._seconds(workload, 1)
        first_token = self._seconds(workload, 1, same_prompts=True)
        decode = self._seconds(workload, 1 + workload.output_len, same_prompts=True) - first_token
        return workload.prompt_len / prefill, workload.output_len / decode

    def _seconds(self, workload: Workload, output_len: int, same_prompts: bool = False) -> float:
        # vLLM needs at least one prompt token, and always generates at least one token.
        request = vars(workload) | {
            "prompt_len": workload.prompt_len or 1,
            "output_len": output_len or 1,
            "same_prompts": same_prompts,
        }
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return float(self._read_reply())

    def _read_reply(self) -> str:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"The engine stopped. See {self._log}.")
        return line


@contextmanager
def start_client(
    name: str, script: str, folder: str, options: Mapping, **variables: str
) -> Iterator[Engine]:
    """Run a client `script` on a model's `folder`, in the environment of the engine `name`."""
    bin_dir, environment = installation(name)
    words = re.findall(r"\w+", f"{name} {options} {[*variables]} {Path(folder).name}")
    log = BUILD_DIR / "bench" / f"{'-'.join(words)[:200]}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [
                bin_dir / "python",
                "-P",
                Path(__file__).with_name(script),
                folder,
                json.dumps(options),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment | variables,
            text=True,
        ) as process,
    ):
        yield Engine(process, log)


def vllm_engine(
    name: str,
    model: str,
    quantization: str | None = None,
    options: Mapping | None = None,
    **variables: str,
) -> AbstractContextManager[Engine]:
    """Start the engine `name`, with `options` for `vllm.LLM` and extra environment `variables`."""
    llm_options = ({"quantization": quantization} if quantization else {}) | dict(options or {})
    if name == PITON:
        llm_options["additional_config"] = NO_DRAFTS | llm_options.get("additional_config", {})
    return start_client(name, "vllm_client.py", download(model), llm_options, **variables)
