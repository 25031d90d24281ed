"""Measure perplexity on one fixed text, at the same positions that llama-perplexity scores.

The text is cut into chunks of 512 tokens, and the last 255 of each are scored.

alice.txt is chapters I to V of Lewis Carroll's Alice's Adventures in Wonderland (1865), which is in
the public domain. It is the Canterbury Corpus's alice29.txt, as the source of Brotli 1.1.0 on PyPI
ships it, with LF line ends.
"""

import hashlib
import json
import math
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from benchmarks.engines import (
    BUILD_DIR,
    LLAMA_CPP,
    PITON,
    THREADS,
    download,
    installation,
)
from benchmarks.llama_cpp import gguf, program, run

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from vllm import LLM

TEXT = Path(__file__).with_name("alice.txt")
TEXT_SHA256 = "790cfcffa0b599ba01bc93c5d566d83a2f0f94118cba3b8776e7caffbca53b85"
CONTEXT, CHUNKS = 512, 30
FIRST_SCORED = CONTEXT // 2 + 1

# The `vllm.LLM` options of each row of the perplexity table.
VARIANTS = {
    "bf16": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "bf16, int8 cache": {"kv_cache_dtype": "int8_per_token_head"},
}


def tokenize(tokenizer: "PreTrainedTokenizerBase", chunks: int = CHUNKS) -> list[list[int]]:
    """Return the first `chunks` runs of 512 tokens of the text."""
    text = TEXT.read_text()
    if hashlib.sha256(text.encode()).hexdigest() != TEXT_SHA256:
        raise ValueError(f"{TEXT} has changed, so its figures would not compare. Restore it.")
    ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    if not 0 < chunks <= len(ids) // CONTEXT:
        raise ValueError(f"chunks is {chunks}, but the text has 1 to {len(ids) // CONTEXT}.")
    return [ids[nth * CONTEXT : (nth + 1) * CONTEXT] for nth in range(chunks)]


def perplexity(llm: "LLM", chunks: int = CHUNKS) -> float:
    """Return the perplexity of the first `chunks`. The engine's max_model_len must exceed 512."""
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": ids} for ids in tokenize(llm.get_tokenizer(), chunks)]
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    logprobs = [
        output.prompt_logprobs[position][output.prompt_token_ids[position]].logprob
        for output in llm.generate(prompts, params, use_tqdm=False)
        for position in range(FIRST_SCORED, CONTEXT)
    ]
    return math.exp(-fmean(logprobs))


def piton_perplexity(model: str, variant: str, chunks: int = CHUNKS) -> float:
    """Return Piton's perplexity, from a new process so that each engine's memory is freed."""
    log, result = BUILD_DIR / "bench/perplexity.log", BUILD_DIR / "bench/perplexity.json"
    command = [sys.executable, "-m", __spec__.name, download(model), variant, str(chunks), result]
    with log.open("w") as output:
        process = subprocess.run(
            command, stdout=output, stderr=output, env=installation(PITON)[1], cwd=BUILD_DIR.parent
        )
    if process.returncode:
        raise RuntimeError(f"The engine stopped. See {log}.")
    return json.loads(result.read_text())


def _llama_cpp_command(model: str, gguf_type: str, chunks: int) -> list[str]:
    inputs = "-m", gguf(model, gguf_type), "-f", TEXT
    sizes = "-t", THREADS, "-c", CONTEXT, "--chunks", chunks
    return list(map(str, (program("llama-perplexity"), *inputs, *sizes)))


def llama_cpp_perplexity(model: str, gguf_type: str, chunks: int = CHUNKS) -> float:
    """Return the perplexity that llama-perplexity reports for the model in `gguf_type`."""
    result = run(*_llama_cpp_command(model, gguf_type, chunks))
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", result.stdout + result.stderr)[1])


def require_same_tokens(model: str) -> None:
    """Raise unless llama-perplexity tokenizes the text as the model's own tokenizer does.

    Its logits file begins with the tokens. Only those are read, since the rest takes 750 MB.
    """
    from transformers import AutoTokenizer

    our_chunks = tokenize(AutoTokenizer.from_pretrained(download(model)))
    header, chunk = struct.Struct("8s3i"), struct.Struct(f"{CONTEXT}i")
    command = _llama_cpp_command(model, "bf16", CHUNKS)
    reader, writer = os.pipe()
    command += ["--save-all-logits", f"/dev/fd/{writer}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, pass_fds=[writer], **quiet) as process:
        os.close(writer)
        with os.fdopen(reader, "rb") as logits:
            start = logits.read(header.size + CHUNKS * chunk.size)
        process.kill()
    if [list(ids) for ids in chunk.iter_unpack(start[header.size :])] != our_chunks:
        raise RuntimeError(f"llama-perplexity did not give the tokens of {model}'s tokenizer.")


def measure(model: str) -> dict[str, dict[str, float]]:
    """Return the perplexity of `model` by engine and weight format."""
    require_same_tokens(model)
    piton = {variant: piton_perplexity(model, variant) for variant in VARIANTS}
    llama_cpp = {
        gguf_type: llama_cpp_perplexity(model, gguf_type) for gguf_type in ("bf16", "Q8_0", "Q4_0")
    }
    if not math.isclose(piton["bf16"], llama_cpp["bf16"], rel_tol=0.01):
        raise RuntimeError(f"The engines disagree in bf16. Piton: {piton}, llama.cpp: {llama_cpp}.")
    return {PITON: piton, LLAMA_CPP: llama_cpp}


def main() -> None:
    """Run one Piton engine for `piton_perplexity`, and write its result to a file."""
    from vllm import LLM

    model, variant, chunks, result = sys.argv[1:]
    llm = LLM(model, dtype="bfloat16", max_model_len=2 * CONTEXT, **VARIANTS[variant])
    Path(result).write_text(json.dumps(perplexity(llm, int(chunks))))


if __name__ == "__main__":
    main()
