"""Starts an engine in this process for a few batches, for the self-test."""

import gc
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vllm_piton.graph import report


class ServeResult(NamedTuple):
    token_ids: list[list[int]]  # Each prompt with what followed it.
    logprobs: list[list[float]]  # Of the generated tokens.
    graph_summary: str


def _plan_of(wrapper: Any) -> str:
    body = wrapper.worker.runner.forward.graphs.get("body")
    if body and (body.why_eager or body.buckets != wrapper.worker.hardware.graph_sizes(8)):
        raise RuntimeError(f"The model is not replayed as it should be: {report.summary(body)}")
    return report.summary(body) if body else ""


def serve_once(
    folder: str, batches: Sequence[list[list[int]]], dtype: torch.dtype, eager: bool, settings: Any
) -> ServeResult:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    from vllm import LLM, SamplingParams

    # An earlier engine that is collected later would end vLLM's groups while this one starts.
    gc.unfreeze()
    gc.collect()
    about_graphs = ("enable_graph_mode", "npu_graph_sizes", *["weight_prefetch_config"] * eager)
    llm: Any = LLM(
        folder,
        dtype=dtype,  # type: ignore[arg-type]  # It takes a torch.dtype too.
        enforce_eager=eager,
        additional_config={key: settings[key] for key in settings if key not in about_graphs},
        skip_tokenizer_init=True,
        max_num_seqs=8,
        max_num_batched_tokens=200,
        kv_cache_memory_bytes=64 << 20,
        use_tqdm_on_load=False,
    )
    try:
        greedy = SamplingParams(temperature=0, max_tokens=24, logprobs=0, ignore_eos=True)
        prompts, texts = [], []
        for batch in batches:
            requests = [{"prompt_token_ids": prompt} for prompt in batch]
            prompts += batch
            texts += [each.outputs[0] for each in llm.generate(requests, greedy, use_tqdm=False)]
        return ServeResult(
            [[*prompt, *text.token_ids] for prompt, text in zip(prompts, texts, strict=True)],
            [
                [own[t].logprob for t, own in zip(x.token_ids, x.logprobs, strict=True)]
                for x in texts
            ],
            *llm.collective_rpc(_plan_of),
        )
    finally:
        llm.llm_engine.engine_core.shutdown()
