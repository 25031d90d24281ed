"""Measure a weight format's KL divergence and top-1 agreement, on text that no model has seen.

The reference is transformers on the bfloat16 checkpoint, computing in float32. A language model
wrote the three texts for this benchmark: a story, a program and some advice.
"""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import outliers
from benchmarks.engines import BUILD_DIR, PITON, download, installation
from benchmarks.outliers import Logprobs

TEXTS = tuple(Path(__file__).with_name(f"unseen{x}.txt") for x in ("", "_code", "_advice"))
TOP = 100


@cache
def _exact(model: str) -> torch.Tensor:
    return outliers.exact_logprobs(model, TEXTS)


def _scores(measured: Logprobs, model: str) -> dict[str, float]:
    agrees = measured.ids[:, 1] == _exact(model).argmax(-1)
    kl = outliers.errors(measured, _exact(model)).mean_kl
    return {"kl": kl, "top1": float(agrees.float().mean())}


def of_llama_cpp(model: str, gguf_type: str) -> dict[str, float]:
    """Return llama.cpp's "kl" and "top1" on the model's file in `gguf_type`."""
    return _scores(outliers.llama_cpp_logprobs(model, gguf_type, TEXTS, TOP), model)


def of_piton(model: str, weights: str, **options: str | None) -> dict[str, float]:
    """Return Piton's "kl", "top1" and "bytes" for `weights`, which are `model` or its GGUF file."""
    with TemporaryDirectory() as folder, (BUILD_DIR / "bench/divergence.log").open("w") as log:
        arguments = model, download(weights), json.dumps(options), f"{folder}/result.pt"
        subprocess.run(
            [sys.executable, "-m", __spec__.name, *arguments],
            stdout=log,
            stderr=log,
            env=installation(PITON)[1] | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
            cwd=BUILD_DIR.parent,
            check=True,
        )
        *logprobs, size = torch.load(arguments[-1])
    return _scores(Logprobs(*logprobs), model) | {"bytes": size}


def main() -> None:
    """Run one engine for `of_piton`, and save its logprobs and the size of its weights."""
    from vllm import LLM

    model, weights, options, result = sys.argv[1:]
    sizes = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**29, "max_logprobs": TOP}
    llm = LLM(weights, **sizes, **json.loads(options))
    (size,) = llm.collective_rpc(lambda worker: worker.demand.weights)
    torch.save([*outliers.piton_logprobs(llm, model, TEXTS, TOP), size], result)


if __name__ == "__main__":
    main()
