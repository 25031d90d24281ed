"""Which activation schemes of compressed-tensors are applied, and which run in float."""

import pytest
import torch
from safetensors.torch import save_file

from vllm_piton import ops
from vllm_piton.quant.checkpoint import Checkpoint
from vllm_piton.quant.compressed_tensors import CompressedTensors, Config

K = 256


def quantized_activations(x, scheme, folder):
    """Return `x` times an int8 identity matrix whose checkpoint has the activation `scheme`."""
    tensors = {"weight": torch.eye(K, dtype=torch.int8), "weight_scale": torch.ones(K, 1)}
    save_file({f"proj.{part}": x for part, x in tensors.items()}, folder / "m.safetensors")
    group = {"targets": ["Linear"], "weights": {"strategy": "channel"}}
    config = Config(
        config_groups={"all": group | {"input_activations": scheme | {"dynamic": True}}}
    )
    matrix = CompressedTensors(config).decode(Checkpoint([folder / "m.safetensors"]).module("proj"))
    return ops.linear.reference(x, ops.unpacked_weight(matrix), None, K, torch.float32)


def rows_with_an_outlier():
    x = torch.randn(4, K, generator=torch.Generator())
    x[:, 5] = 300
    return x


@pytest.mark.parametrize(
    "scheme",
    [
        {"strategy": "token", "symmetric": False},
        {"strategy": "token", "num_bits": 4},
        {"strategy": "group", "group_size": 32},
        {"strategy": "tensor"},
    ],
)
def test_an_unsupported_activation_scheme_leaves_activations_in_float(tmp_path, scheme):
    x = rows_with_an_outlier()
    assert torch.equal(quantized_activations(x, scheme, tmp_path), x)


@pytest.mark.parametrize(
    ("scheme", "group_size"),
    [({"strategy": "token"}, K), ({"strategy": "group", "group_size": 128}, 128)],
)
def test_a_supported_activation_scheme_is_applied(tmp_path, scheme, group_size):
    x = rows_with_an_outlier()
    groups = x.view(-1, group_size)
    scales = groups.abs().amax(-1, keepdim=True) / 127
    expected = ((groups / scales).round() * scales).view_as(x)
    assert torch.equal(quantized_activations(x, scheme, tmp_path), expected)
