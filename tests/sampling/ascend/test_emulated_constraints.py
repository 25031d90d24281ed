"""Sparse and dense constraints edit the logits on the emulated NPU as they do on the host."""

import numpy as np
import pytest
import torch

from tests.support.ascend.state import npu_state
from tests.support.kernels import cpu
from tests.support.npu import fresh_npu, npu  # noqa: F401
from tests.support.requests import admit, params_with
from vllm_piton import ops
from vllm_piton.batch.step import Step
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.sampling.sampler import Sampler
from vllm_piton.sampling.thinking import ThinkingMarkers

pytestmark = pytest.mark.ascend
VOCAB_SIZE = 320


def params_with_lists(count):
    return params_with(
        allowed_token_ids=list(range(4 * count)),
        logit_bias=dict.fromkeys(range(3 * count), 1.5),
        bad_words=[*([token] for token in range(count)), [5, 6]],
        stops=range(count, 2 * count),
        min_tokens=9,
        logprob_token_ids=[7, 6],
    )


def varied_step(repeats):
    all_params = [
        *(params_with_lists(count) for count in (2, 2, 50, 50)),
        params_with(logit_bias={3: 0.0}, presence_penalty=1.0, logprobs=2),
        params_with(thinking_token_budget=1),
    ]
    step = Step((request, 1, [5]) for request in admit(all_params * repeats, [1], VOCAB_SIZE))
    masks = np.full((2, VOCAB_SIZE // 32), 0x7FFF7FFF, np.int32)
    return step, {span.request.id: masks for span in step.spans[1::2]}


def sampled(device, logits, step, grammars, **settings):
    markers = ThinkingMarkers([1], [2], [2])
    sampler = Sampler(SamplingTensors(len(logits)), device.copies, thinking=markers, **settings)
    with ops.use_kernels(device.kernels):
        return sampler.sample(logits, step, grammars).result()


@pytest.mark.parametrize("returns_processed", [False, True])
def test_sparse_and_dense_constraints_match_the_host(returns_processed):
    step, grammars = varied_step(1)
    # A drafter's logits have gaps between their rows.
    padded = torch.randn(len(step.sample_points), VOCAB_SIZE + 64)
    device, expected = npu(), padded[:, :VOCAB_SIZE]
    logits = padded.to(device.torch_device)[:, :VOCAB_SIZE]
    on_host = sampled(cpu(), expected, step, grammars, returns_processed=returns_processed)
    on_npu = sampled(device, logits, step, grammars, returns_processed=returns_processed)
    assert torch.equal(logits.cpu(), expected)
    assert on_npu.tokens == on_host.tokens
    torch.testing.assert_close(on_npu.logprobs.values, on_host.logprobs.values)
    assert torch.equal(on_npu.logprobs.ranks, on_host.logprobs.ranks)


@pytest.mark.parametrize("returns_processed", [False, True])
def test_the_launches_do_not_grow_with_the_batch_and_the_host_waits_once(returns_processed):
    device, counts = npu(), []
    for repeats in (1, 1, 8):
        step, grammars = varied_step(repeats)
        logits = torch.randn(len(step.sample_points), VOCAB_SIZE).to(device.torch_device)
        npu_state.reset_counters()
        sampled(device, logits, step, grammars, returns_processed=returns_processed)
        assert (npu_state.syncs, npu_state.calls["blocking copy"]) == (1, 0)
        counts.append(+npu_state.calls)
    # The first call also uploads constants.
    assert counts[1] == counts[2]
