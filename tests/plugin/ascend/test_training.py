"""Prompt embeddings and routed experts on the emulated NPU, with a step in flight."""

import numpy as np
import pytest
import torch

from tests.support.ascend.state import npu_state
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import engine, generate, preemptions, worker_of
from tests.support.inspection import host_work
from tests.support.npu import fresh_npu, on_npus  # noqa: F401
from tests.support.oracle import assert_within_twice_its_own_error, reported
from tests.support.training import (
    EMBEDS,
    ROUTED,
    TrainingOracle,
    embedded,
    experts_of,
    of_each_kind,
)
from vllm_piton.selftest.checkpoints import deepseek

pytestmark = pytest.mark.ascend
WIDTH = deepseek().hidden_size
PROMPTS = [*of_each_kind(width=WIDTH), *embedded(125, 250, width=WIDTH, seed=1)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(deepseek(), tmp_path_factory.mktemp("deepseek"))


def oracles(model, prompts, outputs):
    return [TrainingOracle(model, prompts, outputs, x) for x in (torch.float32, torch.bfloat16)]


def assert_logprobs_agree(model, prompts, outputs):
    def shifted_embeddings(_, output):
        wrong = {"prompt_embeds": prompts[-1]["prompt_embeds"].roll(1, 0)}
        return [
            (TrainingOracle(model, [wrong], [output]).expected(output) - reported(output)).abs()
        ]

    assert_within_twice_its_own_error(
        outputs, *oracles(model, prompts, outputs), shifted_embeddings
    )


def assert_experts_agree(model, prompts, outputs):
    """Rounding flips some choices: at most twice as many as in transformers' own bfloat16."""
    exact, rounded = (
        np.concatenate([oracle.routed_experts(output) for output in outputs])
        for oracle in oracles(model, prompts, outputs)
    )
    returned = np.concatenate([experts_of(output) for output in outputs])
    bound = 2 * (rounded != exact).any(2).mean()
    assert (returned != exact).any(2).mean() < bound < (returned[1:] != exact[:-1]).any(2).mean()


class TestOneNpu:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        options = {
            "dtype": "bfloat16",
            "block_size": 128,
            "max_model_len": 300,
            "max_num_batched_tokens": 100,
            "num_gpu_blocks_override": 6,
            "additional_config": {"enable_cpu_binding": False},
        }
        with engine(model, **options | EMBEDS | ROUTED) as llm:
            worker = worker_of(llm)
            assert worker.runner.in_flight and not any(host_work(worker).values())
            assert worker.graphs["model's backbone"].buckets
            yield llm

    @pytest.fixture(scope="class")
    @classmethod
    def outputs(cls, llm):
        outputs = generate(llm, PROMPTS) + generate(llm, PROMPTS[-1:])
        assert preemptions(outputs) and outputs[-1].num_cached_tokens
        return outputs

    def test_prompt_embeddings(self, model, outputs):
        assert_logprobs_agree(model, PROMPTS + PROMPTS[-1:], outputs)

    def test_routed_experts(self, model, outputs):
        assert_experts_agree(model, PROMPTS + PROMPTS[-1:], outputs)

    def test_neither_delays_the_launch_of_the_next_step(self, llm, monkeypatch):
        forward, syncs_at_launch = worker_of(llm).runner.forward, []
        run = forward.run
        monkeypatch.setattr(
            forward, "run", lambda *x: syncs_at_launch.append(npu_state.syncs) or run(*x)
        )
        generate(llm, embedded(9, 20, width=WIDTH, seed=2), max_tokens=5)
        assert syncs_at_launch == [0, 0, 1, 2, 3]
        assert (npu_state.syncs, npu_state.calls["blocking copy"]) == (5, 0)


@pytest.mark.full
def test_on_two_npus_with_sequence_and_expert_parallelism(model):
    options = {"tp": 2, "ep": True, "max_model_len": 300}
    with on_npus(model, "A3", {"enable_flashcomm1": True}, **options | EMBEDS | ROUTED) as ranks:
        outputs = ranks.generate(PROMPTS)
    assert_logprobs_agree(model, PROMPTS, outputs)
    assert_experts_agree(model, PROMPTS, outputs)
