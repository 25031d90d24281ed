"""Measure what a request's sampling parameters, such as long token lists, add to the step time.

The model has two small layers and Qwen's vocabulary size, so that the sampler dominates the step.
"""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

NUM_SAMPLES, VOCAB_SIZE, STEPS, ROUNDS = 64, 151_936, 4, 3
PROMPT = "a b c d"


def write_model(folder: Path) -> str:
    """Write a tiny Qwen3 and a word-level tokenizer into `folder`, and return its path."""
    import tokenizers
    import transformers

    from vllm_piton.selftest.checkpoints import write_checkpoint

    # The vocabulary is 54 single letters, and then three-letter words of them.
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ01"
    words = ["<s>", "</s>", "<think>", "</think>", *letters]
    words += (a + b + c for a in letters for b in letters for c in letters)
    vocabulary = {word: token for token, word in enumerate(words[:VOCAB_SIZE])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>"
    ).save_pretrained(folder)
    config = transformers.Qwen3Config(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        tie_word_embeddings=True,
        eos_token_id=1,
    )
    return write_checkpoint(config, folder)


def cases() -> dict[str, dict]:
    """Return the sampling parameters of each row of the table."""
    from vllm.sampling_params import StructuredOutputsParams

    ids = [token * 7919 % VOCAB_SIZE for token in range(100_000)]
    return {
        "100,000 allowed_token_ids": {"allowed_token_ids": ids},
        "100,000 allowed_token_ids, of 2 tokens": {"allowed_token_ids": [7, 8] * 50_000},
        "4,000 allowed_token_ids": {"allowed_token_ids": ids[:4_000]},
        "25,000 logit biases": {"logit_bias": {token: token % 5 - 2.5 for token in ids[:25_000]}},
        "4,000 logit biases": {"logit_bias": dict.fromkeys(ids[:4_000], 1.0)},
        "128 bad_words of up to 8 tokens": {
            "bad_words": [f"{'a ' * (n % 8)}a{a}{b}" for n, (a, b) in enumerate(_pairs(128))]
        },
        "128 stop_token_ids, with min_tokens": {"stop_token_ids": ids[:128], "min_tokens": STEPS},
        "All three penalties": {
            "repetition_penalty": 1.2,
            "frequency_penalty": 0.1,
            "presence_penalty": 0.1,
        },
        "thinking_token_budget": {"thinking_token_budget": 1000},
        "128 logprob_token_ids": {"logprob_token_ids": ids[:128], "detokenize": False},
        "A grammar": {"structured_outputs": StructuredOutputsParams(regex="[a-zA-Z]*")},
    }


def _pairs(count: int) -> list[tuple[str, str]]:
    return [(a, b) for a in "abcdefghijkl" for b in "abcdefghijkl"][:count]


def step_seconds(llm, options: dict, clock) -> tuple[float, float]:
    """Return the time of the step that admits the request, and the median of the later steps."""
    from vllm import SamplingParams

    engine, seconds = llm.llm_engine, []
    params = SamplingParams(n=NUM_SAMPLES, seed=0, max_tokens=1 + STEPS, ignore_eos=True, **options)
    engine.add_request(str(time.monotonic_ns()), PROMPT, params)
    while engine.has_unfinished_requests():
        start = clock()
        engine.step()
        seconds.append(clock() - start)
    # A grammar's first steps may only wait for its compilation.
    return seconds[-1 - STEPS], statistics.median(seconds[-STEPS:])


def main(clock=time.perf_counter, **engine_options) -> None:
    """Print the table of docs/reference/performance.md."""
    os.environ.update(
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        PITON_DEVICE="cpu",
    )
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm import LLM
    from vllm.config import ReasoningConfig

    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(
            write_model(Path(folder)),
            dtype="bfloat16",
            max_model_len=64,
            max_num_seqs=NUM_SAMPLES,
            kv_cache_memory_bytes=64 << 20,
            async_scheduling=False,
            max_logprobs=128,
            reasoning_config=ReasoningConfig(
                reasoning_start_str="<think>", reasoning_end_str="</think>"
            ),
            **engine_options,
        )
        step_seconds(llm, {}, clock)
        ratios, plain_steps = defaultdict(list), []
        for _ in range(ROUNDS):
            for name, options in cases().items():
                plain, constrained = (step_seconds(llm, x, clock) for x in ({}, options))
                ratios[name].append([a / b for a, b in zip(constrained, plain, strict=True)])
                plain_steps.append(plain[1])
        llm.llm_engine.engine_core.shutdown()

    milliseconds = 1000 * statistics.median(plain_steps)
    print(f"\nWith n={NUM_SAMPLES}, a plain step takes {milliseconds:.1f} ms. Relative to that:\n")
    print("| Parameters | First step | Later steps |\n|---|---|---|")
    for name, rounds in ratios.items():
        first, later = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {first:.2f} | {later:.2f} |")


if __name__ == "__main__":
    main()
