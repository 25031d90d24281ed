"""Serves one architecture, and compares its logprobs with transformers' and across batches."""

import json
import os
import tempfile
import textwrap
import traceback
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from tests.conformance.configs import TRAINED_LEN, dynamic_rope_config, tiny_config
from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.engines import engine, generate
from tests.support.oracle import FLOAT32_BOUND, Oracle, reported
from tests.support.rope import max_logprob_diff
from vllm_piton.errors import StartupError

AGREES, REFUSED, UNBUILT, WRONG = "agrees", "refused", "could not be built", "FAILS"
TINY, SHORT, LONG = random_prompts(2, 31, 101)


class Result(NamedTuple):
    """The verdict on one architecture, and a sentence that explains it."""

    verdict: str
    remark: str


def _cause(error, folder):
    traceback.print_exception(error)
    text = str(error).replace(folder, "MODEL").partition(" Download ")[0]
    return textwrap.shorten(text, 200) or type(error).__name__


def _serve(llm):
    """Serve the short request alone, then in a batch with the long one, and then alone again."""
    alone = generate(llm, [SHORT], prompt_logprobs=1, max_tokens=6)
    # The long prompt goes first, so that its last chunk shares a step with the short one.
    beside = generate(llm, [LONG, SHORT, TINY], prompt_logprobs=1, max_tokens=6)
    return alone, beside, generate(llm, [SHORT], prompt_logprobs=1, max_tokens=6)


def _trial(config, folder, oracle_type):
    try:
        oracle = oracle_type(write_checkpoint(config(), Path(folder)))
        oracle.logits(TINY)
    except Exception as error:
        return Result(UNBUILT, f"transformers: {_cause(error, folder)}")
    llm = None
    try:
        with engine(folder, additional_config={"cpu_threads": 1}) as llm:
            (alone,), beside, (afterwards,) = _serve(llm)
    except StartupError as error:
        return Result(REFUSED, _cause(error, folder))
    except Exception as error:
        is_ours = llm or "vllm_piton" in traceback.extract_tb(error.__traceback__)[-1].filename
        cause = _cause(error, folder)
        return Result(WRONG, cause) if is_ours else Result(UNBUILT, f"vLLM: {cause}")
    for when, output in (("beside", beside[1]), ("after", afterwards)):
        if not max_logprob_diff(alone, output) < FLOAT32_BOUND:
            return Result(WRONG, f"A short request gets other logprobs {when} a long one")
    # vLLM may have wrapped transformers' class for torch.compile, and then reads this flag.
    oracle.model.base_model.do_not_compile = True
    worst = oracle.worst_error([alone, *beside])
    return Result(AGREES if worst < FLOAT32_BOUND else WRONG, f"Its worst error is {worst:.1e}")


class _PromptOracle(Oracle):
    """With dynamic NTK, one pass over a long request gives only its prompt and first token."""

    def worst_error(self, outputs):
        errors = []
        # transformers keeps the frequencies of its longest sequence, so that one comes last.
        for output in sorted(outputs, key=lambda x: len(x.prompt_token_ids)):
            if len(prompt := output.prompt_token_ids) > TRAINED_LEN:
                del output.outputs[0].logprobs[1:]
            expected = self.expected(output, prompt if len(prompt) > TRAINED_LEN else None)
            errors.append(reported(output) - expected)
        return float(torch.cat(errors).abs().max())


def trial(name, folder):
    """Try the default config and then, if that agrees, the config with dynamic NTK RoPE."""
    # This comes first, since vLLM may put a config class of its own in place of transformers'.
    has_plain_rope = dynamic_rope_config(name) is not None
    result = _trial(partial(tiny_config, name), f"{folder}/default", Oracle)
    if result.verdict != AGREES or not has_plain_rope:
        return result
    dynamic = _trial(partial(dynamic_rope_config, name), f"{folder}/dynamic", _PromptOracle)
    if dynamic.verdict == WRONG:
        return Result(WRONG, f"With dynamic RoPE: {dynamic.remark}")
    return Result(AGREES, f"{result.remark}. With dynamic RoPE: {'. '.join(dynamic)}")


def try_and_save(name, file):
    """Run a trial in this process, and write its result to `file` and its log beside that."""
    with file.with_suffix(".log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        file.write_text(json.dumps(trial(name, folder)))
