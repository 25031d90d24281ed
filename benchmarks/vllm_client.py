"""Holds one `vllm.LLM` with default settings, and times the work that arrives on standard input.

It runs in Piton's environment and in the peer's, so it imports nothing of this project.
"""

import json
import os
import random
import sys
import time


def drafts(llm) -> list[int]:
    counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    return [counts.get(f"vllm:spec_decode_num_{each}_tokens", 0) for each in ("draft", "accepted")]


def chat(llm, messages: list[str], params) -> list:
    """The fields of an `Answer`."""
    llm.reset_prefix_cache()
    before, start = drafts(llm), time.perf_counter()
    outputs = llm.chat([[{"role": "user", "content": x}] for x in messages], params, use_tqdm=False)
    seconds, times = time.perf_counter() - start, [each.metrics for each in outputs]
    decode = max(each.last_token_ts for each in times) - max(each.first_token_ts for each in times)
    counts = (now - then for now, then in zip(drafts(llm), before, strict=True))
    return [[list(each.outputs[0].token_ids) for each in outputs], seconds, decode, *counts]


def main() -> None:
    # vLLM logs to standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    # SmolLM2's own length. granite's would not fit the peer's cache.
    llm = LLM(sys.argv[1], **{"dtype": "bfloat16", "max_model_len": 8192} | json.loads(sys.argv[2]))
    chance, prompts = random.Random(0), []
    print("ready", file=answers)
    for line in sys.stdin:
        work = json.loads(line)
        if "texts" in work:
            start = time.perf_counter()
            llm.embed(work["texts"], use_tqdm=False)
            print(time.perf_counter() - start, file=answers)
            continue
        if "messages" in work:
            params = SamplingParams(**{"temperature": 0} | work["sampling"])
            print(json.dumps(chat(llm, work["messages"], params)), file=answers)
            continue
        # New prompts miss the prefix cache.
        if not work["same_prompts"]:
            prompts = [
                {"prompt_token_ids": chance.choices(range(100, 49000), k=work["prompt"])}
                for _ in range(work["requests"])
            ]
        params = SamplingParams(max_tokens=work["generated"], ignore_eos=True, **work["sampling"])
        adapter = work["adapter"] and LoRARequest("adapter", 1, work["adapter"])
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False, lora_request=adapter)
        seconds = time.perf_counter() - start
        assert all(len(each.outputs[0].token_ids) == work["generated"] for each in outputs)
        print(seconds, file=answers)


if __name__ == "__main__":
    main()
