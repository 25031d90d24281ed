"""The sampler makes the same operator calls on the CPU, however many requests use its features."""

from collections import Counter

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.kernels import cpu
from tests.support.requests import admit, params_with
from vllm_piton import ops
from vllm_piton.batch.step import Step
from vllm_piton.sampling.arguments import SamplingTensors
from vllm_piton.sampling.sampler import Sampler

VOCAB_SIZE = 320


class CountedCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.name()] += 1
        return func(*args, **kwargs or {})


def calls_for(num_reqs):
    all_params = [
        params_with(
            temperature=0.7,
            top_k=20,
            logprobs=1 + index % 3,
            min_tokens=5,
            stops=[index],
            logit_bias={index: 1.0},
            allowed_token_ids=list(range(index, index + 100)),
            bad_words=[[index + 1], [1, index + 2]],
            presence_penalty=1.0,
        )
        for index in range(num_reqs)
    ]
    step, device = Step((x, 1, [1]) for x in admit(all_params, [1], VOCAB_SIZE)), cpu()
    grammars = {span.request.id: np.full((2, 10), 0x7FFF7FFF, np.int32) for span in step.spans}
    logits = torch.randn(2 * num_reqs, VOCAB_SIZE)
    sampler = Sampler(SamplingTensors(len(logits)), device.copies)
    with ops.use_kernels(device.kernels), CountedCalls() as calls:
        assert not sampler.sample(logits, step, grammars).result().failures
    return calls.counts


def test_every_feature_takes_a_fixed_number_of_operators():
    few = calls_for(3)
    assert few == calls_for(64)
    assert (few["piton::bias_logits"], few["piton::restrict_logits"]) == (1, 2)
