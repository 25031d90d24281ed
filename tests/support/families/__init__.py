"""Tiny checkpoints and oracles of the SSM and DSA models, in sizes that both devices fuse."""

import tempfile
from functools import cache
from pathlib import Path

import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.families import bailing, glm5_next, kimi_k3
from tests.support.families.configs import CONFIGS
from tests.support.families.ties import DSAOracle
from tests.support.oracle import Oracle, assert_within_twice_its_own_error, errors_of_a_wrong_state

SSM_FAMILIES = (
    "qwen3_next",
    "qwen3_5",
    "mamba2",
    "nemotron_h",
    "nemotron_3",
    "bailing",
    "kimi_linear",
    "kimi_k3",
    # It also has DSA.
    "glm5_next",
)
DSA_FAMILIES = "deepseek_v32", "glm_dsa", "deepseek_v4"
# transformers does not have these.
_PLAIN_TORCH = {"bailing": bailing, "kimi_k3": kimi_k3}


@cache
def _root():
    return tempfile.TemporaryDirectory()


def new_folder(name):
    """Return a new empty folder, which is deleted when the process ends."""
    return Path(tempfile.mkdtemp(prefix=name, dir=_root().name))


@cache
def checkpoint(family):
    """Return the folder of a family's tiny random checkpoint, written once in each process."""
    folder = new_folder(family)
    if family in _PLAIN_TORCH:
        return _PLAIN_TORCH[family].write(folder)
    if family == "glm5_next":
        return glm5_next.write(folder)
    return write_checkpoint(CONFIGS[family](), folder)


def oracle(family, dtype=torch.float32):
    """Return the reference model for `checkpoint(family)`, computing in `dtype`."""
    if family in _PLAIN_TORCH:
        return Oracle(_PLAIN_TORCH[family].model(dtype))
    if family == "glm5_next":
        return glm5_next.oracle(checkpoint(family), dtype)
    return (DSAOracle if family in DSA_FAMILIES else Oracle)(checkpoint(family), dtype)


def caches_only_at_prompt_end(family):
    """Return whether prefix hits stop at a prompt's end, where vLLM keeps sliding window blocks."""
    return family == "deepseek_v4"


def assert_rounds_within_bound(outputs, family, dtype):
    """Assert that 16-bit `outputs` err at most twice as much as the oracle does in `dtype`."""
    faults = errors_of_a_wrong_state if family in SSM_FAMILIES else None
    assert_within_twice_its_own_error(outputs, oracle(family), oracle(family, dtype), faults)
