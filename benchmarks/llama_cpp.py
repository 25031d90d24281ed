"""Run llama.cpp's benchmark programs, and convert models to the GGUF files that they read."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.engines import BASELINES_DIR, THREADS, Workload, download


def run(*command: object) -> subprocess.CompletedProcess[str]:
    """Run a command and capture its output. If it fails, raise with the end of its stderr."""
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result


def program(name: str) -> Path:
    """Return the path of one of llama.cpp's programs."""
    return BASELINES_DIR / "llama.cpp/build/bin" / name


def _convertible(model: str, scratch: str) -> str:
    """Return the model's folder. GPT-2 is saved again, without masks that the converter refuses."""
    folder = download(model)
    if json.loads(Path(folder, "config.json").read_text())["model_type"] != "gpt2":
        return folder
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for loader in (AutoModelForCausalLM, AutoTokenizer):
        loader.from_pretrained(folder).save_pretrained(scratch)
    return scratch


def gguf(model: str, gguf_type: str = "bf16") -> Path:
    """Return the model's GGUF file in bf16, Q8_0 or Q4_0. It is written on first use."""
    file = BASELINES_DIR / f"{Path(model).name}-{gguf_type}.gguf"
    if not file.exists():
        partial = file.with_suffix(".part")
        if gguf_type == "bf16":
            converter = BASELINES_DIR / "llama.cpp/convert_hf_to_gguf.py"
            flags = "--outtype=bf16", f"--outfile={partial}"
            with TemporaryDirectory() as scratch:
                run(sys.executable, converter, _convertible(model, scratch), *flags)
        else:
            run(program("llama-quantize"), gguf(model), partial, gguf_type, THREADS)
        partial.rename(file)
    return file


class LlamaCpp:
    """llama.cpp as a baseline, with the timing methods of `VllmEngine`.

    Each workload runs with flash attention on or off, whichever was faster on its first run.
    """

    def __init__(self, model: str, gguf_type: str = "bf16") -> None:
        self._file = gguf(model, gguf_type)
        self._flash: dict[tuple[int, int, int], str] = {}

    def rate(self, workload: Workload) -> float:
        """Run the workload, and return its prompt and output tokens per second."""
        if workload.num_requests > 1:
            return self._batched(workload)["speed"]
        flags = "-p", workload.prompt_len, "-n", workload.output_len, "-r", 1, "-o", "jsonl"
        return self._best(workload, "avg_ts", "llama-bench", *flags)["avg_ts"]

    def long_rates(self, workload: Workload) -> tuple[float, float]:
        """Return the tokens per second of a long prefill, and of the decode after it."""
        result = self._batched(workload)
        return result["speed_pp"], result["speed_tg"]

    def _batched(self, workload: Workload) -> dict[str, float]:
        context = workload.num_requests * (workload.prompt_len + workload.output_len + 64)
        flags = "-npp", workload.prompt_len, "-ntg", workload.output_len
        flags += "-npl", workload.num_requests, "-c", context, "--output-format", "jsonl"
        return self._best(workload, "speed", "llama-batched-bench", *flags)

    def _best(self, workload: Workload, speed: str, name: str, *flags: object) -> dict[str, float]:
        def attempt(flash: str) -> dict[str, float]:
            output = run(program(name), "-m", self._file, "-t", THREADS, "-fa", flash, *flags)
            return json.loads(
                next(line for line in output.stdout.splitlines() if line.startswith("{"))
            )

        key = workload.num_requests, workload.prompt_len, workload.output_len
        results = {
            flash: attempt(flash)
            for flash in ([self._flash[key]] if key in self._flash else ["on", "off"])
        }
        self._flash[key] = max(results, key=lambda flash: results[flash][speed])
        return results[self._flash[key]]
