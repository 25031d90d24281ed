"""Hold one `vllm.LLM` with default settings, and time the requests that arrive on standard input.

This runs in Piton's environment and in that of vLLM's CPU back end, so it imports nothing from
this project. `engines.Engine` is the other end of the pipe.
"""

import json
import os
import random
import sys
import time
from itertools import pairwise
from statistics import median


def draft_counts(llm) -> list[int]:
    """Return how many draft tokens the engine has verified so far, and how many it accepted."""
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return [counts.get(f"vllm:spec_decode_num_{kind}_tokens", 0) for kind in ("draft", "accepted")]


def chat(llm, messages: list[str], params) -> list:
    """Answer the messages as one batch, and return the fields of an `engines.ChatResult`."""
    llm.reset_prefix_cache()
    before, start = draft_counts(llm), time.perf_counter()
    outputs = llm.chat([[{"role": "user", "content": x}] for x in messages], params, use_tqdm=False)
    seconds, stats = time.perf_counter() - start, [output.metrics for output in outputs]
    decode = max(x.last_token_ts for x in stats) - max(x.first_token_ts for x in stats)
    counts = (now - then for now, then in zip(draft_counts(llm), before, strict=True))
    return [[list(output.outputs[0].token_ids) for output in outputs], seconds, decode, *counts]


def beside_stream(llm, prompts: list[list[int]]) -> list[float]:
    """Prefill the prompts in turn beside a stream, and return `Engine.stream_gaps`."""
    from vllm import SamplingParams

    engine, times = llm.llm_engine, []

    def add(tokens: list[int], max_tokens: int) -> str:
        params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
        name = f"{max_tokens} {time.perf_counter()}"
        engine.add_request(name, {"prompt_token_ids": tokens}, params)
        return name

    def step() -> set[str]:
        names = {output.request_id for output in engine.step()}
        times.extend([time.perf_counter()] * (stream in names))
        return names

    stream = add(prompts[0][-32:], 4000)
    while len(times) < 64:
        step()
    for name in (add(prompt, 1) for prompt in prompts):
        while name not in step():
            pass
    gaps = [later - earlier for earlier, later in pairwise(times)]
    engine.abort_request([stream])
    return [median(gaps[:63]), max(gaps[63:]), sum(gaps[63:])]


def touch_kv_cache(worker) -> None:
    """Write to every block of the KV cache of a Piton worker."""
    import torch

    with torch.inference_mode():
        worker.runner.kv_cache.zero_blocks(range(worker.cache_config.num_gpu_blocks))


def main() -> None:
    """Load the model `argv[1]` with the JSON options `argv[2]`, and serve until the input ends."""
    # vLLM logs to standard output, so the replies get a file descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    # 8,192 is SmolLM2's context length. granite's would not fit the baseline's KV cache.
    llm = LLM(sys.argv[1], **{"dtype": "bfloat16", "max_model_len": 8192} | json.loads(sys.argv[2]))
    rng, prompts = random.Random(0), []
    print("ready", file=replies)
    for line in sys.stdin:
        request = json.loads(line)
        if "touch_kv_cache" in request:
            llm.collective_rpc(touch_kv_cache)
            print(file=replies)
            continue
        if "texts" in request:
            start = time.perf_counter()
            llm.embed(request["texts"], use_tqdm=False)
            print(time.perf_counter() - start, file=replies)
            continue
        if lengths := request.get("beside_stream"):
            long_prompts = [rng.choices(range(100, 49000), k=length) for length in lengths]
            print(json.dumps(beside_stream(llm, long_prompts)), file=replies)
            continue
        if "messages" in request:
            params = SamplingParams(**{"temperature": 0} | request["sampling"])
            print(json.dumps(chat(llm, request["messages"], params)), file=replies)
            continue
        # New prompts miss the prefix cache.
        if not request["same_prompts"]:
            prompts = [
                {"prompt_token_ids": rng.choices(range(100, 49000), k=request["prompt_len"])}
                for _ in range(request["num_requests"])
            ]
        output_len = request["output_len"]
        params = SamplingParams(max_tokens=output_len, ignore_eos=True, **request["sampling"])
        adapter = request["adapter"] and LoRARequest("adapter", 1, request["adapter"])
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False, lora_request=adapter)
        seconds = time.perf_counter() - start
        assert all(len(output.outputs[0].token_ids) == output_len for output in outputs)
        print(seconds, file=replies)


if __name__ == "__main__":
    main()
