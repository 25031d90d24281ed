"""Holds one `vllm.LLM` with default settings, and times the work that arrives on standard input.

It runs in Piton's environment and in the peer's, so it imports nothing of this project.
"""

import json
import os
import random
import sys
import time


def main() -> None:
    # vLLM logs to standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from vllm import LLM, SamplingParams

    # SmolLM2's own length. granite's would not fit the peer's cache.
    llm = LLM(sys.argv[1], dtype="bfloat16", max_model_len=8192, **json.loads(sys.argv[2]))
    chance, prompts = random.Random(0), []
    print("ready", file=answers)
    for line in sys.stdin:
        work = json.loads(line)
        # New prompts miss the prefix cache.
        if not work["same_prompts"]:
            prompts = [
                {"prompt_token_ids": chance.choices(range(100, 49000), k=work["prompt"])}
                for _ in range(work["requests"])
            ]
        params = SamplingParams(max_tokens=work["generated"], ignore_eos=True, **work["sampling"])
        start = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        assert all(len(each.outputs[0].token_ids) == work["generated"] for each in outputs)
        print(seconds, file=answers)


if __name__ == "__main__":
    main()
