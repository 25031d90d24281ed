"""Speculation on SmolLM2-1.7B, in turns with plain decoding, on the prompts of prompts.toml."""

import tomllib
from contextlib import ExitStack
from pathlib import Path

from benchmarks.engines import MODELS, PITON, Chat, download, vllm_engine
from benchmarks.speed import new_samples, warm_up

_PROMPTS = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text())
_NO_REPEATS = {"repetition_penalty": 100.0, "ignore_eos": True}
# SmolLM2's tokens 0, 1 and 2, at the highest temperature that vLLM takes.
_DICE = {"allowed_token_ids": [32, 33, 34], "temperature": 2.0, "seed": 0}
WORK = {
    "editing": [Chat([each], {"max_tokens": 256}) for each in _PROMPTS["editing"]],
    "chat": [Chat([each], {"max_tokens": 96}) for each in _PROMPTS["chat"][:4]],
    "unpredictable": [
        Chat([x], {"max_tokens": 64} | _NO_REPEATS) for x in _PROMPTS["unpredictable"]
    ],
    "misleading": [Chat(_PROMPTS["misleading"], {"max_tokens": 96} | _DICE)],
    "batch": [Chat(_PROMPTS["chat"], {"max_tokens": 48})],
}


def options_of(method: str) -> dict:
    own = {"kv_cache_memory_bytes": 2 << 30, "disable_log_stats": False}
    if method == "plain":
        return own
    drafter = {"model": download(MODELS["135M"]), "num_speculative_tokens": 5}
    given = {"num_speculative_tokens": 16} if method == "ngram" else drafter
    return own | {"speculative_config": {"method": method} | given}


def measure(rounds: int) -> dict:
    figures = {kind: {} for kind in WORK}
    with ExitStack() as stack:
        # The plain engine runs next to each that it is compared with.
        engines = {
            name: stack.enter_context(vllm_engine(PITON, MODELS["1.7B"], options=options_of(name)))
            for name in ("ngram", "plain", "draft_model")
        }
        for engine in engines.values():
            warm_up(engine)
        # The hardest first, while the engines have yet to measure their costs.
        for kind, chats in reversed(WORK.items()):
            own = figures[kind] = new_samples()
            for _ in range(rounds):
                turns = [[engine.chat(chat) for engine in engines.values()] for chat in chats]
                assert all(a.tokens == b.tokens == c.tokens for a, b, c in turns), "other text"
                for name, answers in zip(engines, zip(*turns, strict=True), strict=True):
                    tokens = [len(each) for answer in answers for each in answer.tokens]
                    decoded = sum(tokens) - len(tokens)
                    own[name]["decode"].append(decoded / sum(a.decode_seconds for a in answers))
                    own[name]["whole"].append(sum(tokens) / sum(a.seconds for a in answers))
                    own[name]["drafted"].append(sum(a.drafted for a in answers) / decoded)
                    own[name]["accepted"].append(sum(a.accepted for a in answers) / decoded)
            print(f"  {kind} is done", flush=True)
    return figures
