"""Serves a few batches on an in-process vLLM engine, for `piton doctor --selftest`."""

import gc
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from vllm_piton.graph import report


class ServeResult(NamedTuple):
    """What `serve_once` returns, with one list for each request."""

    token_ids: list[list[int]]  # The prompt, then the generated tokens.
    logprobs: list[list[float]]  # Of the generated tokens.
    graph_summary: str


def _graph_summary(wrapper: Any) -> str:
    worker = wrapper.worker
    backbone = worker.runner.forward.graphs.get("backbone")
    sizes = worker.hardware.graph_sizes(worker.vllm_config.scheduler_config.max_num_seqs)
    if backbone and (backbone.why_eager or backbone.buckets != sizes):
        raise RuntimeError(f"The model is not replayed as it should be: {report.summary(backbone)}")
    return report.summary(backbone) if backbone else ""


@contextmanager
def _engine(folder: str, eager: bool, settings: Any, **options: Any) -> Iterator[Any]:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    from vllm import LLM

    # An earlier engine that is collected later would destroy this one's process groups.
    gc.unfreeze()
    gc.collect()
    graph_settings = ("enable_graph_mode", "npu_graph_sizes", *["weight_prefetch_config"] * eager)
    llm: Any = LLM(
        folder,
        enforce_eager=eager,
        additional_config={key: settings[key] for key in settings if key not in graph_settings},
        skip_tokenizer_init=True,
        kv_cache_memory_bytes=64 << 20,
        use_tqdm_on_load=False,
        **options,
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def serve_once(
    folder: str, batches: Sequence[list[list[int]]], dtype: torch.dtype, eager: bool, settings: Any
) -> ServeResult:
    """Start an engine on `folder`, generate 24 greedy tokens for each prompt, and shut it down.

    `batches` holds the prompts' token ids, and `settings` is the `--additional-config`.
    """
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 200}
    with _engine(folder, eager, settings, dtype=dtype, **limits) as llm:
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=24, logprobs=0, ignore_eos=True)
        prompts, completions = [], []
        for batch in batches:
            requests = [{"prompt_token_ids": prompt} for prompt in batch]
            prompts += batch
            completions += [x.outputs[0] for x in llm.generate(requests, greedy, use_tqdm=False)]
        return ServeResult(
            [
                [*prompt, *completion.token_ids]
                for prompt, completion in zip(prompts, completions, strict=True)
            ],
            [
                [top[t].logprob for t, top in zip(x.token_ids, x.logprobs, strict=True)]
                for x in completions
            ],
            *llm.collective_rpc(_graph_summary),
        )


def decode_seconds(folder: str, dtype: torch.dtype, settings: Any, num_steps: int) -> float:
    """Return the median time between one request's tokens, with dummy weights in graph mode."""
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 64}
    with _engine(folder, False, settings, dtype=dtype, load_format="dummy", **limits) as llm:
        from vllm import SamplingParams

        llm.collective_rpc(_graph_summary)
        greedy = SamplingParams(temperature=0, max_tokens=num_steps + 1, ignore_eos=True)
        engine, times = llm.llm_engine, []
        engine.add_request("decode", {"prompt_token_ids": [3, 4]}, greedy)
        while engine.has_unfinished_requests():
            if engine.step():
                times.append(time.perf_counter())
        if len(times) <= num_steps:
            raise RuntimeError(f"The request ended after {len(times)} steps.")
        return statistics.median(end - start for start, end in pairwise(times))
