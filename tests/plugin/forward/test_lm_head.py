"""`LmHead` computes logits from the hidden states that it is given, wherever they are stored."""

import pytest
import torch

from tests.support.kernels import cpu
from vllm_piton import ops
from vllm_piton.batch.step import HiddenStates
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.forward.lm_head import LmHead


@pytest.mark.parametrize("is_captured", [False, True])
@torch.no_grad()
def test_logits_come_from_the_selected_tokens_of_the_argument(is_captured):
    lm_head = LmHead(lambda hidden_states: hidden_states * 2, cpu(), 4, Peers())
    buffer = torch.arange(64.0).view(32, 2)
    elsewhere = torch.tensor([[-1.0, -2.0], [-3.0, -4.0], [-5.0, -6.0]])
    with ops.use_kernels(cpu().kernels):
        if is_captured:
            assert lm_head.capture(buffer).replayable.all()
        assert lm_head.logits(HiddenStates(buffer[:8], [5, 0])).tolist() == [[20, 22], [0, 2]]
        assert lm_head.final_logits(HiddenStates(elsewhere, [2])).tolist() == [[-10, -12]]
        assert lm_head.final_logits(HiddenStates(elsewhere, [])) is None
