"""Run engines in a child process's own Python, so that a benchmark can reach their workers."""

import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from benchmarks.engines import BUILD_DIR, NO_DRAFTS, PITON, installation


def _set_up() -> None:
    os.environ.update(installation(PITON)[1], VLLM_ENABLE_V1_MULTIPROCESSING="0")
    (BUILD_DIR / "bench").mkdir(parents=True, exist_ok=True)
    with (BUILD_DIR / "bench/in-process.log").open("w") as log:
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)


def in_child(function: Callable[..., Any], *args: object) -> Any:
    """Return `function(*args)` from a new process, whose memory is then free again."""
    with ProcessPoolExecutor(1, get_context("spawn"), _set_up) as pool:
        return pool.submit(function, *args).result()


def start_worker(model: str, threads: int, **options: Any) -> tuple[Any, Any]:
    """Start an engine without the weight cache in this process. Return its `LLM` and its worker."""
    from vllm import LLM

    settings = {"cpu_threads": threads, "weight_cache_gib": 0} | NO_DRAFTS
    llm = LLM(model, skip_tokenizer_init=True, additional_config=settings, **options)
    return llm, llm.collective_rpc(lambda wrapper: wrapper.worker)[0]
