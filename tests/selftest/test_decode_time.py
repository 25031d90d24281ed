"""The bytes that the self-test counts for its decode step."""

import pytest
import torch
import transformers

from vllm_piton.selftest.checkpoints import dense_of_size
from vllm_piton.selftest.decode_time import weight_bytes


@pytest.mark.parametrize("size", [16 << 20, 300 << 20, 4 << 30])
def test_a_step_reads_every_matrix_but_the_embedding(size):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config := dense_of_size(size))
    linears = (layer for layer in model.modules() if isinstance(layer, torch.nn.Linear))
    num_bytes = 2 * sum(layer.weight.numel() for layer in linears)
    assert weight_bytes(config, torch.bfloat16) == num_bytes
    assert 0.7 * size < num_bytes <= size
