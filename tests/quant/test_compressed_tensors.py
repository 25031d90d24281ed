import pytest
import torch
from safetensors.torch import save_file

from vllm_piton import ops
from vllm_piton.quant.checkpoint import Checkpoint
from vllm_piton.quant.compressed_tensors import CompressedTensors, Config

DEPTH = 256


def inputs_as_multiplied(x, scheme, folder):
    """Through a stored identity matrix, whose checkpoint quantizes its inputs by `scheme`."""
    tensors = {"weight": torch.eye(DEPTH, dtype=torch.int8), "weight_scale": torch.ones(DEPTH, 1)}
    save_file({f"proj.{part}": each for part, each in tensors.items()}, folder / "m.safetensors")
    group = {"targets": ["Linear"], "weights": {"strategy": "channel"}}
    config = Config(
        config_groups={"all": group | {"input_activations": scheme | {"dynamic": True}}}
    )
    matrix = CompressedTensors(config).decode(Checkpoint([folder / "m.safetensors"]).module("proj"))
    return ops.linear.reference(x, matrix.as_tensors(), None, DEPTH, torch.float32)


def rows_with_an_outlier():
    x = torch.randn(4, DEPTH, generator=torch.Generator())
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
def test_a_rounding_that_piton_lacks_leaves_the_inputs_unrounded(tmp_path, scheme):
    x = rows_with_an_outlier()
    assert torch.equal(inputs_as_multiplied(x, scheme, tmp_path), x)


@pytest.mark.parametrize(
    ("scheme", "width"),
    [({"strategy": "token"}, DEPTH), ({"strategy": "group", "group_size": 128}, 128)],
)
def test_a_rounding_that_piton_has_is_kept(tmp_path, scheme, width):
    x = rows_with_an_outlier()
    groups = x.view(-1, width)
    scales = groups.abs().amax(-1, keepdim=True) / 127
    expected = ((groups / scales).round() * scales).view_as(x)
    assert torch.equal(inputs_as_multiplied(x, scheme, tmp_path), expected)
