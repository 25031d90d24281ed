"""Sparse and dense constraints edit the logits on the emulated NPU as they do on the host."""

import numpy as np
import pytest
import torch

from tests.support.npu import fresh_npu, npu  # noqa: F401
from tests.support.requests import admit, params_with
from vllm_piton import ops
from vllm_piton.batch.step import Step
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.sampling.constraints import ThinkingMarkers
from vllm_piton.sampling.sampler import Sampler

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


def test_sparse_and_dense_constraints_match_the_host():
    all_params = [
        *(params_with_lists(count) for count in (2, 2, 50, 50)),
        params_with(logit_bias={3: 0.0}, presence_penalty=1.0),
        params_with(thinking_token_budget=1),
    ]
    step = Step((request, 1, [5]) for request in admit(all_params, [1], VOCAB_SIZE))
    masks = np.full((2, VOCAB_SIZE // 32), 0x7FFF7FFF, np.int32)
    sampler = Sampler(
        SamplingTensors(len(step.sample_points)), thinking=ThinkingMarkers([1], [2], [2])
    )
    expected, device = torch.randn(len(step.sample_points), VOCAB_SIZE), npu()
    logits, grammars = expected.to(device.torch_device), {"1": masks, "3": masks}
    on_host = sampler.sample(expected, step, grammars)
    with ops.use_kernels(device.kernels):
        on_npu = sampler.sample(logits, step, grammars)
    assert torch.equal(logits.cpu(), expected)
    assert on_npu.tokens == on_host.tokens
    torch.testing.assert_close(on_npu.logprobs, on_host.logprobs)
