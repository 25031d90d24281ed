"""Run llama.cpp's benchmark programs, and convert models to the GGUF files that they read."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.engines import BASELINES_DIR, IK_LLAMA_CPP, LLAMA_CPP, THREADS, Workload, download

Rates = tuple[float, ...]


def run(*command: object, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    """Run a command and capture its output. If it fails, raise with the end of its stderr."""
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", cwd=cwd
    )
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result


def program(name: str, engine: str = LLAMA_CPP) -> Path:
    """Return the path of one of llama.cpp's programs, or of its fork's."""
    return BASELINES_DIR / engine / "build/bin" / name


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
    """Return the model's GGUF file in bf16 or a type of llama-quantize, written on first use."""
    file = BASELINES_DIR / f"{Path(model).name}-{gguf_type}.gguf"
    if not file.exists():
        unfinished = file.with_suffix(".part")
        if gguf_type == "bf16":
            converter = BASELINES_DIR / "llama.cpp/convert_hf_to_gguf.py"
            flags = "--outtype=bf16", f"--outfile={unfinished}"
            with TemporaryDirectory() as scratch:
                run(sys.executable, converter, _convertible(model, scratch), *flags)
        else:
            run(program("llama-quantize"), gguf(model), unfinished, gguf_type, THREADS)
        unfinished.rename(file)
    return file


class LlamaCpp:
    """llama.cpp or ik_llama.cpp as a baseline, with the timing methods of `Engine`.

    llama.cpp has flash attention on or off, and ik_llama.cpp repacks its weights or does not. Each
    workload runs in whichever way was faster on its first run, and a batch as a prefill does.
    """

    def __init__(self, model: str, gguf_type: str = "bf16", engine: str = LLAMA_CPP) -> None:
        self._file, self._engine = gguf(model, gguf_type), engine
        self._choices: dict[tuple[int, int], bool] = {}

    def rate(self, workload: Workload) -> float:
        """Run the workload, and return its prompt and output tokens per second."""
        if workload.num_requests > 1:
            prefills = [x for (_, output_len), x in self._choices.items() if not output_len]
            return max(self._batched(workload, x)[-1] for x in prefills[:1] or (True, False))
        return self._best(workload, lambda is_on: (self._single(workload, is_on),))[-1]

    def long_rates(self, workload: Workload) -> tuple[float, float]:
        """Return the tokens per second of a long prefill, and of the decode after it."""
        prefill, decode, _ = self._best(workload, partial(self._batched, workload))
        return prefill, decode

    def _best(self, workload: Workload, attempt: Callable[[bool], Rates]) -> Rates:
        key = workload.prompt_len, workload.output_len
        choices = [self._choices[key]] if key in self._choices else [True, False]
        results = {is_on: attempt(is_on) for is_on in choices}
        self._choices[key] = max(results, key=lambda is_on: results[is_on][-1])
        return results[self._choices[key]]

    def _run(self, name: str, *flags: object) -> str:
        # ik_llama.cpp writes a log into its working directory.
        command = program(name, self._engine), "-m", self._file, "-t", THREADS, *flags
        result = run(*command, cwd=BASELINES_DIR)
        return result.stdout + result.stderr

    def _single(self, workload: Workload, is_on: bool) -> float:
        option = ("-rtr", int(is_on)) if self._engine == IK_LLAMA_CPP else _flash(is_on)
        sizes = "-p", workload.prompt_len, "-n", workload.output_len
        output = self._run("llama-bench", *option, *sizes, "-r", 1, "-o", "json")
        return float(re.findall(r'"avg_ts": ([\d.]+)', output)[0])

    def _batched(self, workload: Workload, is_on: bool) -> Rates:
        """Return the tokens per second of the prompts, of the outputs, and of both."""
        # With several sequences, an assertion fails in ik_llama.cpp's flash attention.
        repacking = *_flash(workload.num_requests == 1), *["-rtr"] * is_on
        option = repacking if self._engine == IK_LLAMA_CPP else _flash(is_on)
        context = workload.num_requests * (workload.prompt_len + workload.output_len + 64)
        flags = "-npp", workload.prompt_len, "-ntg", workload.output_len
        flags += "-npl", workload.num_requests, "-c", context
        output = self._run("llama-batched-bench", *option, *flags)
        row = re.findall(r"^\|[ \d.|]+\|$", output, re.MULTILINE)[-1]
        return tuple(map(float, row.split("|")[6::2]))


def _flash(is_on: bool) -> tuple[str, str]:
    return "-fa", "on" if is_on else "off"
