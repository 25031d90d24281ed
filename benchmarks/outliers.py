"""Measure a quantized model's error at every position, against transformers in float32.

A mean hides what quantization does to the few tokens with massive activations, so this also gives
the worst position. The texts are the first 512 tokens of alice.txt and of unseen.txt. A language
model wrote the second for this benchmark, so the measured models cannot have memorized it.

`python -m benchmarks.outliers` prints the table. It needs the baselines that `make bench` installs.
"""

import os
import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams

from benchmarks.engines import BASELINES_DIR, THREADS
from benchmarks.llama_cpp import gguf, program, run
from benchmarks.perplexity import CONTEXT, TEXT

MODELS = {
    "GPT-2": "openai-community/gpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
TEXTS = TEXT, TEXT.with_name("unseen.txt")
# The KL divergence is over an engine's likeliest tokens, with all the others as one more outcome.
TOP = 20
Texts = tuple[Path, ...]


class Logprobs(NamedTuple):
    """Token ids and logprobs, both `[num_positions, 1 + top]`.

    Column 0 is the text's next token, and the other columns are the engine's likeliest tokens.
    """

    ids: Tensor
    values: Tensor


class Errors(NamedTuple):
    """How far an engine's logprobs are from those of transformers in float32."""

    perplexity_rise: float
    mean_kl: float
    worst_kl: float
    worst_logprob: float  # The largest logprob error of the text's actual next token.


@cache
def tokenize_texts(model: str, paths: Texts = TEXTS) -> list[list[int]]:
    """Return the first 512 token ids of each text."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = (path.read_text() for path in paths)
    return [tokenizer.encode(x, add_special_tokens=False, verbose=False)[:CONTEXT] for x in texts]


@torch.no_grad()
def exact_logprobs(model: str, texts: Texts = TEXTS) -> Tensor:
    """Return the `[num_positions, vocab_size]` logprobs of transformers in float32."""
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    logits = (oracle(torch.tensor([ids[:-1]])).logits[0] for ids in tokenize_texts(model, texts))
    return torch.cat([x.log_softmax(-1) for x in logits])


def piton_logprobs(llm: LLM, model: str, texts: Texts = TEXTS, top: int = TOP) -> Logprobs:
    """Return the engine's prompt logprobs on the texts. Its max_model_len must exceed 512."""
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=top, detokenize=False)
    prompts = [{"prompt_token_ids": ids} for ids in tokenize_texts(model, texts)]
    ids, values = [], []
    for output in llm.generate(prompts, params, use_tqdm=False):
        for token, row in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True):
            ids.append([token, *sorted(row, key=lambda x: -row[x].logprob)[:top]])
            values.append([row[x].logprob for x in ids[-1]])
    return Logprobs(torch.tensor(ids), torch.tensor(values))


def llama_cpp_logprobs(
    model: str, gguf_type: str, texts: Texts = TEXTS, top: int = TOP
) -> Logprobs:
    """Return llama.cpp's logprobs on the texts, with the weights in `gguf_type`."""
    ids, values = [], []
    for prompt in tokenize_texts(model, texts):
        command = map(str, (_logits_program(), gguf(model, gguf_type), THREADS, *prompt[:-1]))
        stdout = subprocess.run(list(command), capture_output=True, check=True).stdout
        logits = torch.frombuffer(bytearray(stdout), dtype=torch.float32).view(len(prompt) - 1, -1)
        ids.append(torch.cat([torch.tensor(prompt[1:])[:, None], logits.topk(top).indices], dim=1))
        values.append(logits.log_softmax(-1).gather(1, ids[-1]))
    return Logprobs(torch.cat(ids), torch.cat(values))


@cache
def _logits_program() -> Path:
    binary, source = program("llama_logits"), Path(__file__).with_name("llama_logits.cpp")
    headers = (f"-I{BASELINES_DIR}/llama.cpp/{folder}" for folder in ("include", "ggml/include"))
    libraries = f"-L{binary.parent}", f"-Wl,-rpath,{binary.parent}", "-lllama"
    run(os.environ.get("CXX", "c++"), source, *headers, *libraries, "-o", binary)
    return binary


def errors(measured: Logprobs, exact: Tensor) -> Errors:
    """Compare an engine's logprobs with the result of `exact_logprobs`."""

    def outcomes(logprobs: Tensor) -> Tensor:
        top = logprobs[:, 1:].exp()
        return torch.cat([top, (1 - top.sum(-1, keepdim=True)).clamp(min=1e-6)], dim=1)

    actual, expected = measured.values.double(), exact.gather(1, measured.ids).double()
    loss = expected[:, 0] - actual[:, 0]
    p, q = outcomes(expected), outcomes(actual)
    kl = (p * (p / q).log()).sum(-1)
    return Errors(*map(float, (loss.mean().expm1(), kl.mean(), kl.max(), loss.abs().max())))


def measure(model: str) -> Iterator[tuple[str, Errors]]:
    """Yield the name and the errors of Piton's int8 in two dtypes, and of llama.cpp's Q8_0."""
    exact = exact_logprobs(model)
    options = {"max_model_len": 2 * CONTEXT, "kv_cache_memory_bytes": 2**28}
    for dtype in ("bfloat16", "float32"):
        llm = LLM(model, dtype=dtype, quantization="int8", **options)
        yield f"Piton int8, {dtype}", errors(piton_logprobs(llm, model), exact)
        llm.llm_engine.engine_core.shutdown()
    yield "llama.cpp Q8_0", errors(llama_cpp_logprobs(model, "Q8_0"), exact)


def main() -> None:
    """Print the table of docs/reference/performance.md."""
    rows = [
        f"| {name} | {engine} | {rise:+.2%} | {mean_kl:.4f} | {worst_kl:.3f} | {worst:.2f} |"
        for name, model in MODELS.items()
        for engine, (rise, mean_kl, worst_kl, worst) in measure(model)
    ]
    print("| Model | Engine | Perplexity | Mean KL | Worst KL | Worst logprob error |")
    print("| --- " * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
