"""Serves one architecture, and holds it against transformers."""

import json
import os
import tempfile
import textwrap
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

from tests.conformance.configs import tiny_config
from tests.support.checkpoints import random_prompts, write_checkpoint
from tests.support.engines import engine, generate
from tests.support.oracle import FLOAT32_BOUND, Oracle
from vllm_piton.errors import StartupError

AGREES, REFUSED, UNBUILT, WRONG = "agrees", "refused", "could not be built", "FAILS"
PROMPTS = random_prompts(2, 31, 101)


class Result(NamedTuple):
    verdict: str
    remark: str


def _cause(error, folder):
    traceback.print_exception(error)
    text = str(error).replace(folder, "MODEL").partition(" Download ")[0]
    return textwrap.shorten(text, 200) or type(error).__name__


def trial(name, folder):
    try:
        oracle = Oracle(write_checkpoint(tiny_config(name), Path(folder)))
        oracle.logits(PROMPTS[0])
    except Exception as error:
        return Result(UNBUILT, f"transformers: {_cause(error, folder)}")
    llm = None
    try:
        with engine(folder, additional_config={"cpu_threads": 1}) as llm:
            outputs = generate(llm, PROMPTS, prompt_logprobs=1, max_tokens=6)
    except StartupError as error:
        return Result(REFUSED, _cause(error, folder))
    except Exception as error:
        is_ours = llm or "vllm_piton" in traceback.extract_tb(error.__traceback__)[-1].filename
        cause = _cause(error, folder)
        return Result(WRONG, cause) if is_ours else Result(UNBUILT, f"vLLM: {cause}")
    # The older vLLM has wrapped transformers' own class, and now asks each instance this.
    oracle.model.base_model.do_not_compile = True
    worst = oracle.worst_error(outputs)
    return Result(AGREES if worst < FLOAT32_BOUND else WRONG, f"Its worst error is {worst:.1e}")


def try_and_save(name, file):
    """In a process of its own. Its log goes beside the result."""
    with file.with_suffix(".log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        file.write_text(json.dumps(trial(name, folder)))
