"""Serves a few batches on an in-process vLLM engine, for `piton doctor --selftest`."""

import gc
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm_piton.graph import report


class ServeResult(NamedTuple):
    """What `serve_once` returns, with one list for each request."""

    token_ids: list[list[int]]  # The prompt, then the generated tokens.
    logprobs: list[list[float]]  # Of the generated tokens.
    graph_summary: str


def _graph_summary(wrapper: Any) -> str:
    backbone = wrapper.worker.runner.forward.graphs.get("backbone")
    if backbone and (
        backbone.why_eager or backbone.buckets != wrapper.worker.hardware.graph_sizes(8)
    ):
        raise RuntimeError(f"The model is not replayed as it should be: {report.summary(backbone)}")
    return report.summary(backbone) if backbone else ""


def serve_once(
    folder: str, batches: Sequence[list[list[int]]], dtype: torch.dtype, eager: bool, settings: Any
) -> ServeResult:
    """Start an engine on `folder`, generate 24 greedy tokens for each prompt, and shut it down.

    `batches` holds the prompts' token ids, and `settings` is the `--additional-config`.
    """
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    from vllm import LLM, SamplingParams

    # An earlier engine that is collected later would destroy this one's process groups.
    gc.unfreeze()
    gc.collect()
    graph_settings = ("enable_graph_mode", "npu_graph_sizes", *["weight_prefetch_config"] * eager)
    llm: Any = LLM(
        folder,
        dtype=dtype,  # type: ignore[arg-type]  # It takes a torch.dtype too.
        enforce_eager=eager,
        additional_config={key: settings[key] for key in settings if key not in graph_settings},
        skip_tokenizer_init=True,
        max_num_seqs=8,
        max_num_batched_tokens=200,
        kv_cache_memory_bytes=64 << 20,
        use_tqdm_on_load=False,
    )
    try:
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
    finally:
        llm.llm_engine.engine_core.shutdown()
