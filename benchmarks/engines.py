"""Piton and its two peers behind one question: how many tokens a second on this work?"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import snapshot_download

from vllm_piton.devices.cpu.host import Host

FOLDER = Path(__file__).parents[1] / "build"
PEERS = FOLDER / "peers"
THREADS = Host().threads()

PITON, VLLM_CPU, LLAMA_CPP = "Piton", "vLLM's CPU back end", "llama.cpp"


@dataclass(frozen=True)
class Work:
    requests: int
    prompt: int
    generated: int
    sampling: Mapping[str, float] = field(default_factory=lambda: {"temperature": 0})

    @property
    def tokens(self) -> int:
        return self.requests * (self.prompt + self.generated)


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
    commands = PEERS / "vllm-cpu/bin"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:THREADS]))
    openmp = ":".join(map(str, (PEERS / "vllm-cpu/lib").glob("libiomp5.so")))
    return commands, environment | {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": cores,
        "LD_PRELOAD": openmp,
        "PATH": f"{commands}:{os.environ['PATH']}",
    }


class Vllm:
    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log
        self._answer()

    def rate(self, work: Work) -> float:
        return work.tokens / self._seconds(work, work.generated)

    def capture_seconds(self) -> float:
        return float(re.search(r"\(compilation: ([\d.]+) s", self._log.read_text())[1])

    def long_rates(self, work: Work) -> tuple[float, float]:
        """Of the prompt, and of decoding after it. The repeats find the prompt in the cache."""
        prefill = self._seconds(work, 1)
        first = self._seconds(work, 1, same_prompts=True)
        decode = self._seconds(work, 1 + work.generated, same_prompts=True) - first
        return work.prompt / prefill, work.generated / decode

    def _seconds(self, work: Work, generated: int, same_prompts: bool = False) -> float:
        # vLLM needs one token to start from, and always gives one.
        request = vars(work) | {
            "prompt": work.prompt or 1,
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
def vllm_engine(name: str, model: str, **variables: str) -> Iterator[Vllm]:
    commands, environment = installation(name)
    log = FOLDER / "bench" / f"{commands.parent.name}{''.join(variables)}.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            [
                commands / "python",
                "-P",
                Path(__file__).with_name("vllm_client.py"),
                download(model),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment | variables,
            text=True,
        ) as process,
    ):
        yield Vllm(process, log)


class LlamaCpp:
    """Each kind of work gets flash attention on or off, whichever was faster on its first try."""

    def __init__(self, model: str) -> None:
        self._file = PEERS / f"{Path(model).name}-bf16.gguf"
        self._flash: dict[tuple[int, int, int], str] = {}
        if not self._file.exists():
            converter, partial = (
                PEERS / "llama.cpp/convert_hf_to_gguf.py",
                self._file.with_suffix(".part"),
            )
            command = [
                sys.executable,
                converter,
                download(model),
                "--outtype=bf16",
                f"--outfile={partial}",
            ]
            subprocess.run(command, check=True, capture_output=True)
            partial.rename(self._file)

    def rate(self, work: Work) -> float:
        if work.requests > 1:
            return self._batched(work)["speed"]
        sizes = "-p", work.prompt, "-n", work.generated
        return self._best(work, "avg_ts", "llama-bench", *sizes, "-r", 1, "-o", "jsonl")["avg_ts"]

    def long_rates(self, work: Work) -> tuple[float, float]:
        result = self._batched(work)
        return result["speed_pp"], result["speed_tg"]

    def _batched(self, work: Work) -> dict[str, float]:
        context = work.requests * (work.prompt + work.generated + 64)
        sizes = "-npp", work.prompt, "-ntg", work.generated, "-npl", work.requests, "-c", context
        return self._best(work, "speed", "llama-batched-bench", *sizes, "--output-format", "jsonl")

    def _best(self, work: Work, speed: str, program: str, *flags: object) -> dict[str, float]:
        def run(flash: str) -> dict[str, float]:
            command = [
                PEERS / "llama.cpp/build/bin" / program,
                "-m",
                self._file,
                "-t",
                THREADS,
                "-fa",
                flash,
                *flags,
            ]
            output = subprocess.run(
                list(map(str, command)), check=True, capture_output=True, text=True
            )
            return json.loads(
                next(line for line in output.stdout.splitlines() if line.startswith("{"))
            )

        key = work.requests, work.prompt, work.generated
        results = {
            flash: run(flash)
            for flash in ([self._flash[key]] if key in self._flash else ["on", "off"])
        }
        self._flash[key] = max(results, key=lambda flash: results[flash][speed])
        return results[self._flash[key]]
