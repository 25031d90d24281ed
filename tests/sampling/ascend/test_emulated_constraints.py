"""Each form of a constraint edits logits on the emulated card as it does on the host."""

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
VOCABULARY = 320


def lists_of(count):
    return params_with(
        allowed_token_ids=list(range(4 * count)),
        logit_bias=dict.fromkeys(range(3 * count), 1.5),
        bad_words=[*([token] for token in range(count)), [5, 6]],
        stops=range(count, 2 * count),
        min_tokens=9,
        logprob_token_ids=[7, 6],
    )


def test_listed_and_whole_row_constraints():
    every = [
        *(lists_of(count) for count in (2, 2, 50, 50)),
        params_with(logit_bias={3: 0.0}, presence_penalty=1.0),
        params_with(thinking_token_budget=1),
    ]
    step = Step((request, 1, [5]) for request in admit(every, [1], VOCABULARY))
    masks = np.full((2, VOCABULARY // 32), 0x7FFF7FFF, np.int32)
    sampler = Sampler(
        SamplingTensors(len(step.sample_points)), thinking=ThinkingMarkers([1], [2], [2])
    )
    expected, device = torch.randn(len(step.sample_points), VOCABULARY), npu()
    logits, grammars = expected.to(device.torch_device), {"1": masks, "3": masks}
    on_host = sampler.sample(expected, step, grammars)
    with ops.use_kernels(device.kernels):
        drawn = sampler.sample(logits, step, grammars)
    assert torch.equal(logits.cpu(), expected)
    assert drawn.tokens == on_host.tokens
    torch.testing.assert_close(drawn.logprobs, on_host.logprobs)
