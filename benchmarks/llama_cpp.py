"""llama.cpp's programs, and the GGUF files that they read."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.engines import BASELINES_DIR, THREADS, Workload, download


def run(*command: object) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result


def program(name: str) -> Path:
    return BASELINES_DIR / "llama.cpp/build/bin" / name


def _convertible(model: str, scratch: str) -> str:
    """The model's folder. GPT-2 is saved again, without the masks that the converter refuses."""
    folder = download(model)
    if json.loads(Path(folder, "config.json").read_text())["model_type"] != "gpt2":
        return folder
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(folder).save_pretrained(scratch)
    return scratch


def gguf(model: str, weights: str = "bf16") -> Path:
    """The model with weights in bf16, Q8_0 or Q4_0, written on first use."""
    file = BASELINES_DIR / f"{Path(model).name}-{weights}.gguf"
    if not file.exists():
        partial = file.with_suffix(".part")
        if weights == "bf16":
            converter = BASELINES_DIR / "llama.cpp/convert_hf_to_gguf.py"
            flags = "--outtype=bf16", f"--outfile={partial}"
            with TemporaryDirectory() as scratch:
                run(sys.executable, converter, _convertible(model, scratch), *flags)
        else:
            run(program("llama-quantize"), gguf(model), partial, weights, THREADS)
        partial.rename(file)
    return file


class LlamaCpp:
    """Each kind of work gets flash attention on or off, whichever was faster on its first try."""

    def __init__(self, model: str, weights: str = "bf16") -> None:
        self._file = gguf(model, weights)
        self._flash: dict[tuple[int, int, int], str] = {}

    def rate(self, work: Workload) -> float:
        if work.num_requests > 1:
            return self._batched(work)["speed"]
        sizes = "-p", work.prompt_len, "-n", work.output_len
        return self._best(work, "avg_ts", "llama-bench", *sizes, "-r", 1, "-o", "jsonl")["avg_ts"]

    def long_rates(self, work: Workload) -> tuple[float, float]:
        result = self._batched(work)
        return result["speed_pp"], result["speed_tg"]

    def _batched(self, work: Workload) -> dict[str, float]:
        context = work.num_requests * (work.prompt_len + work.output_len + 64)
        sizes = (
            "-npp",
            work.prompt_len,
            "-ntg",
            work.output_len,
            "-npl",
            work.num_requests,
            "-c",
            context,
        )
        return self._best(work, "speed", "llama-batched-bench", *sizes, "--output-format", "jsonl")

    def _best(self, work: Workload, speed: str, name: str, *flags: object) -> dict[str, float]:
        def attempt(flash: str) -> dict[str, float]:
            output = run(program(name), "-m", self._file, "-t", THREADS, "-fa", flash, *flags)
            return json.loads(
                next(line for line in output.stdout.splitlines() if line.startswith("{"))
            )

        key = work.num_requests, work.prompt_len, work.output_len
        results = {
            flash: attempt(flash)
            for flash in ([self._flash[key]] if key in self._flash else ["on", "off"])
        }
        self._flash[key] = max(results, key=lambda flash: results[flash][speed])
        return results[self._flash[key]]
