"""The requests of the soak test, and their expected answers."""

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
# Invalid request bodies. One that is not JSON is given as bytes.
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
    # The expected token ids of each choice.
    tokens: list[list[int]]


def _random_request(index, rng):
    start, words = rng.randrange(len(TEXT) - 200), rng.choice((3, 12, 40, 70, 150))
    prompt = " ".join(TEXT[start : start + words])
    body = {"model": SMOL, "max_tokens": rng.choice((8, 40, 70)), "return_token_ids": True}
    body |= _STYLES[index % len(_STYLES)]
    if index % 3:
        return COMPLETIONS, body | {"prompt": prompt, "logprobs": 0}
    return CHAT, body | {"messages": [{"role": "user", "content": prompt}], "logprobs": True}


def _assert_agrees(oracle, body, answer):
    for choice in answer["choices"]:
        prompt = answer.get("prompt_token_ids") or choice["prompt_token_ids"]
        tokens = choice["token_ids"]
        reported = choice["logprobs"]
        ours = reported.get("token_logprobs") or [each["logprob"] for each in reported["content"]]
        logprobs = oracle.logits(prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1)
        errors = logprobs[range(len(tokens)), tokens] - torch.tensor(ours)
        # A grammar masks other tokens, which can only raise the logprob of an allowed one.
        worst = (errors if "structured_outputs" in body else errors.abs()).max()
        assert worst < FLOAT32_BOUND, (body, worst)
        if "structured_outputs" in body:
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            assert text.lstrip().startswith("{")
            assert choice["finish_reason"] == "length" or "name" in json.loads(text)
        elif not body["temperature"] and "repetition_penalty" not in body:
            assert logprobs.argmax(-1).tolist() == tokens, body


def cases_from(server, count=42):
    """Send each request alone, check the answer against transformers, and return the cases."""
    rng, oracle, cases = random.Random(0), Oracle(SMOL), []
    for path, body in (_random_request(index, rng) for index in range(count)):
        answer = server.http.post(server.url + path, json=body).raise_for_status().json()
        _assert_agrees(oracle, body, answer)
        cases.append(Case(path, body, [choice["token_ids"] for choice in answer["choices"]]))
    return cases
