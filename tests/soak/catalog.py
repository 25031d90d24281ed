"""The requests of the soak, and their right answers."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.engines import SMOL
from tests.support.oracle import FLOAT32_BOUND, Oracle

TEXT = (Path(__file__).parents[2] / "benchmarks/alice.txt").read_text().split()
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
_STYLES = (
    {"temperature": 0},
    {"temperature": 0, "stop": [".", "\n\n"]},
    {"temperature": 0, "repetition_penalty": 1.3, "min_tokens": 8},
    {"temperature": 0.9, "top_p": 0.9, "seed": 1},
    {"temperature": 1, "top_k": 20, "presence_penalty": 0.5, "n": 2, "seed": 2},
    {"temperature": 0, "structured_outputs": {"json": _SCHEMA}},
    {"temperature": 0.7, "logit_bias": {"28": 3}, "bad_words": ["the"], "seed": 3},
)
# As bytes, if they are no JSON.
BAD = (
    b'{"model": ',
    {"prompt": "Hi", "model": "other"},
    {"prompt": "word " * 2000},
    {"prompt": [10**7]},
    {"prompt": "Hi", "temperature": -1},
    {"prompt": "Hi", "seed": 2**70},
    {"prompt": "Hi", "max_tokens": 10**6},
    {"prompt": "Hi", "structured_outputs": {"regex": "("}},
)


class Case(NamedTuple):
    path: str
    body: dict
    # Of each choice.
    tokens: list[list[int]]


def _asked(nth, chance):
    start, words = chance.randrange(len(TEXT) - 200), chance.choice((3, 12, 40, 70, 150))
    prompt = " ".join(TEXT[start : start + words])
    body = {"model": SMOL, "max_tokens": chance.choice((8, 40, 70)), "return_token_ids": True}
    body |= _STYLES[nth % len(_STYLES)]
    if nth % 3:
        return COMPLETIONS, body | {"prompt": prompt, "logprobs": 0}
    return CHAT, body | {"messages": [{"role": "user", "content": prompt}], "logprobs": True}


def _assert_agrees(oracle, body, answer):
    for choice in answer["choices"]:
        prompt = answer.get("prompt_token_ids") or choice["prompt_token_ids"]
        tokens = choice["token_ids"]
        stated = choice["logprobs"]
        ours = stated.get("token_logprobs") or [each["logprob"] for each in stated["content"]]
        scores = oracle.logits(prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1)
        errors = scores[range(len(tokens)), tokens] - torch.tensor(ours)
        # Among the tokens that a grammar allows, one can only be likelier.
        worst = (errors if "structured_outputs" in body else errors.abs()).max()
        assert worst < FLOAT32_BOUND, (body, worst)
        if "structured_outputs" in body:
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            assert text.lstrip().startswith("{")
            assert choice["finish_reason"] == "length" or "name" in json.loads(text)
        elif not body["temperature"] and "repetition_penalty" not in body:
            assert scores.argmax(-1).tolist() == tokens, body


def cases_from(server, count=42):
    """Each is answered alone, and held against transformers."""
    chance, oracle, cases = random.Random(0), Oracle(SMOL), []
    for path, body in (_asked(nth, chance) for nth in range(count)):
        answer = server.http.post(server.url + path, json=body).raise_for_status().json()
        _assert_agrees(oracle, body, answer)
        cases.append(Case(path, body, [choice["token_ids"] for choice in answer["choices"]]))
    return cases
