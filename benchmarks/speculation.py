"""Measure speculative decoding on SmolLM2-1.7B, on the prompts of prompts.toml."""

import tomllib
from contextlib import ExitStack
from pathlib import Path

from benchmarks.engines import MODELS, PITON, Chat, download, vllm_engine
from benchmarks.speed import new_samples, warm_up

PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text())
_NO_REPEATS = {"repetition_penalty": 100.0, "ignore_eos": True}
# SmolLM2's tokens for the digits 0, 1 and 2, at the highest temperature that vLLM accepts.
_RANDOM_DIGITS = {"allowed_token_ids": [32, 33, 34], "temperature": 2.0, "seed": 0}
CHATS = {
    "editing": [Chat([x], {"max_tokens": 256}) for x in PROMPTS["editing"]],
    "chat": [Chat([x], {"max_tokens": 96}) for x in PROMPTS["chat"][:4]],
    "unpredictable": [
        Chat([x], {"max_tokens": 64} | _NO_REPEATS) for x in PROMPTS["unpredictable"]
    ],
    "misleading": [Chat(PROMPTS["misleading"], {"max_tokens": 96} | _RANDOM_DIGITS)],
    "batch": [Chat(PROMPTS["chat"], {"max_tokens": 48})],
    "large batch": [Chat(PROMPTS["chat"] * 4, {"max_tokens": 24})],
}


def engine_options(method: str) -> dict:
    """Return the `vllm.LLM` options for "ngram", "draft_model" or "plain" (no drafts)."""
    common = {"kv_cache_memory_bytes": 2 << 30, "disable_log_stats": False}
    if method == "plain":
        return common
    drafter = {"model": download(MODELS["135M"]), "num_speculative_tokens": 5}
    method_options = {"num_speculative_tokens": 16} if method == "ngram" else drafter
    return common | {"speculative_config": {"method": method} | method_options}


def measure(rounds: int) -> dict:
    """Return the rates and draft counts of each method, by workload."""
    figures = {kind: {} for kind in CHATS}
    with ExitStack() as stack:
        # The engine without drafts runs in the middle, next to both that it is compared with.
        engines = {
            name: stack.enter_context(
                vllm_engine(PITON, MODELS["1.7B"], options=engine_options(name))
            )
            for name in ("ngram", "plain", "draft_model")
        }
        for engine in engines.values():
            warm_up(engine)
        # The hardest workloads come first, before the engines have measured their step times.
        for kind, chats in reversed(CHATS.items()):
            runs = figures[kind] = new_samples()
            for _ in range(rounds):
                turns = [[engine.chat(chat) for engine in engines.values()] for chat in chats]
                assert all(a.tokens == b.tokens == c.tokens for a, b, c in turns), "tokens differ"
                for name, results in zip(engines, zip(*turns, strict=True), strict=True):
                    tokens = [len(ids) for result in results for ids in result.tokens]
                    decoded = sum(tokens) - len(tokens)
                    runs[name]["decode"].append(decoded / sum(a.decode_seconds for a in results))
                    runs[name]["whole"].append(sum(tokens) / sum(a.seconds for a in results))
                    runs[name]["drafted"].append(sum(a.drafted for a in results) / decoded)
                    runs[name]["accepted"].append(sum(a.accepted for a in results) / decoded)
            print(f"  {kind} is done", flush=True)
    return figures
