"""GGUF's types, decoded and packed, against the `gguf` package's own decoders."""

import gguf
import pytest
import torch

from tests.support.gguf_tensors import HELD_TYPES, random_blocks
from tests.support.kernels import cpu, run_on
from vllm_piton import ops
from vllm_piton.devices.ascend.weight_formats import without_blocks
from vllm_piton.quant.gguf.blocks import DECODERS
from vllm_piton.quant.matrix import in_one_format

each_type = pytest.mark.parametrize("type", HELD_TYPES, ids=lambda x: x.name)
N, K = 32, 768


def decoded(type):
    """Return a random weight as Piton and as `gguf` decodes it, and its size in a file."""
    raw = random_blocks(type, N, K)
    blocks = torch.from_numpy(raw).view(N, -1, gguf.GGML_QUANT_SIZES[type][1])
    return DECODERS[type.name](blocks), torch.from_numpy(gguf.dequantize(raw, type)), raw.nbytes


def held_values(matrix):
    weight, k = cpu().weights.pack(matrix), matrix.shape[1]
    return run_on(cpu(), ops.embedding, torch.arange(N), weight, N, k, torch.float32, None)


@each_type
def test_every_value_is_kept_exactly_in_about_the_files_bytes(type):
    matrix, expected, file_bytes = decoded(type)
    assert torch.equal(matrix.dequantized(), expected)
    assert torch.equal(held_values(matrix), expected)
    assert sum(x.nbytes for x in cpu().weights.pack(matrix).tensors()) < 1.05 * file_bytes


@each_type
@pytest.mark.parametrize("columns", [range(384, 768), range(256, 512), range(96, 192)], ids=str)
def test_a_tp_shard_may_cut_a_super_block(type, columns):
    matrix, expected, _ = decoded(type)
    assert torch.equal(held_values(matrix.slice_inputs(columns)), expected[:, columns])


@pytest.mark.parametrize("names", ["Q4_K Q5_K", "Q4_0 Q8_0", "Q4_K Q6_K", "IQ4_XS Q3_K Q5_1"])
def test_several_types_fit_one_format_exactly(names):
    matrices, expected, _ = zip(
        *(decoded(gguf.GGMLQuantizationType[x]) for x in names.split()), strict=True
    )
    unified = in_one_format(matrices)
    assert all(x.can_concat_with(unified[0]) for x in unified)
    assert all(map(torch.equal, map(held_values, unified), expected))


@each_type
def test_an_npu_gets_the_same_values_in_groups(type):
    matrix, expected, _ = decoded(type)
    if matrix.block_size:
        matrix.scales[0] = 0
        expected[0] = matrix.dequantized()[0]
    grouped = without_blocks(matrix)
    assert grouped.is_minifloat or int(grouped.qweight.int().abs().max()) <= 1 << grouped.bits - 1
    torch.testing.assert_close(grouped.dequantized(), expected, rtol=0, atol=1e-5)
