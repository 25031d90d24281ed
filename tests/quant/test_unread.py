"""Quantized weights that stay in their file until they are packed, in each stored layout."""

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.support.gguf_tensors import write_llama
from tests.support.kernels import assert_same_bits, cpu
from vllm_piton.errors import StartupError
from vllm_piton.quant import awq, fp8
from vllm_piton.quant.checkpoint import Checkpoint
from vllm_piton.quant.gguf.format import Gguf
from vllm_piton.quant.gguf.reader import GgufReader
from vllm_piton.quant.matrix import QuantizedMatrix, concat_matrices, stack_matrices
from vllm_piton.quant.unread import locate_weights

N, K = 72, 160
AWQ_ORDER = 0, 4, 1, 5, 2, 6, 3, 7


def packed_along_rows(fields, bits, dtype, order=None):
    """Pack each row's fields into elements. Field i of an element goes to the place order[i]."""
    count = 8 * dtype.itemsize // bits
    shifts = torch.tensor(order or range(count)) * bits
    return (fields.long().unflatten(1, (-1, count)) << shifts).sum(-1).to(dtype)


# The bits, the dtype of `qweight`, how a file stores the fields, and what `locate_weights` is told.
LAYOUTS = {
    "FP8": (8, torch.float8_e4m3fn, lambda x: x, {}),
    "FP4": (4, torch.uint8, lambda x: packed_along_rows(x, 4, torch.uint8), {}),
    "int8": (8, torch.int8, lambda x: x ^ 128, {"is_signed": True}),
    "compressed-tensors": (4, torch.int8, lambda x: packed_along_rows(x, 4, torch.int32), {}),
    "GPTQ": (
        4,
        torch.int8,
        lambda x: packed_along_rows(x, 4, torch.int32).T,
        {"is_transposed": True},
    ),
    "GPTQ int8": (
        8,
        torch.int8,
        lambda x: packed_along_rows(x, 8, torch.int32).T,
        {"is_transposed": True},
    ),
    "AWQ": (
        4,
        torch.int8,
        lambda x: packed_along_rows(x.T, 4, torch.int32, AWQ_ORDER),
        {"is_transposed": True, "output_order": AWQ_ORDER},
    ),
    "ModelSlim": (
        4,
        torch.int8,
        lambda x: packed_along_rows(x.T ^ 8, 4, torch.uint8).T,
        {"is_signed": True, "output_order": (0, 1)},
    ),
}


def stored_and_read(layout, folder, seed=0):
    """Return one weight twice: unread in its file, and with the values that were written."""
    bits, dtype, store, options = LAYOUTS[layout]
    generator = torch.Generator().manual_seed(seed)
    fields = torch.randint(1 << bits, (N, K), generator=generator, dtype=torch.uint8)
    save_file({"proj.weight": store(fields).contiguous()}, file := folder / f"{seed}.safetensors")
    unread = locate_weights(Checkpoint([file]).module("proj"), "weight", (N, K), bits, **options)
    values = (
        (fields.long() - (1 << bits - 1)).to(dtype) if dtype == torch.int8 else fields.view(dtype)
    )
    scheme = torch.rand(N, 1, generator=generator), bits, K
    return QuantizedMatrix(unread.outline(dtype), *scheme, unread=unread), QuantizedMatrix(
        values, *scheme
    )


def interleaved_and_padded(stack):
    return functional.pad(stack.unflatten(1, (-1, 2)).transpose(1, 2), (0, 0, 0, 28)).flatten(1, 2)


CHANGES = {
    "whole": lambda a, b: a,
    "column-parallel": lambda a, b: concat_matrices([a.slice_outputs(range(9, 50)), b]),
    "row-parallel": lambda a, b: a.slice_inputs(range(64, 160)),
    "cut within a byte": lambda a, b: a.slice_inputs(range(53, 106)),
    "experts": lambda a, b: stack_matrices([b, a]).map_outputs(interleaved_and_padded),
    "one expert": lambda a, b: stack_matrices([a, b])[1],
    "beside a read one": lambda a, b: concat_matrices([a, b.loaded()]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", CHANGES)
def test_an_unread_weight_is_read_and_packed_as_its_values_would_be(layout, change, tmp_path):
    pairs = (stored_and_read(layout, tmp_path, seed) for seed in range(2))
    unread, read = (CHANGES[change](*x) for x in zip(*pairs, strict=True))
    assert bool(unread.unread) == (change != "beside a read one")
    assert_same_bits(unread.loaded().qweight, read.qweight)
    assert_same_bits(*(cpu().weights.pack(x).data for x in (unread, read)))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"row_offsets": torch.tensor([1])}, "within `bytes`"),
        ({"row_offsets": torch.tensor([-1])}, "negative"),
        ({"targets": torch.tensor([32])}, "within the panels"),
        ({"bits": 8}, "fields of as many bits"),
    ],
)
def test_the_packer_refuses_to_go_outside_its_arrays(changed, message):
    zero = torch.tensor([0])
    arguments = {
        "panels": torch.empty(1, 16, 32, dtype=torch.uint8),
        "bytes": torch.zeros(16, dtype=torch.uint8),
        "column_offsets": torch.arange(32),
    } | dict.fromkeys(("bits", "field_bits"), 4)
    arguments |= {"is_minifloat": False, "is_signed": False, "targets": zero, "row_offsets": zero}
    cpu().runtime.pack_quantized(**arguments)
    with pytest.raises(ValueError, match=message):
        cpu().runtime.pack_quantized(**arguments | changed)


def test_a_shard_of_a_gguf_weight_decodes_only_its_own_blocks(tmp_path):
    write_llama(file := tmp_path / "model.gguf")
    format, checkpoint = Gguf(torch.float32), Checkpoint([file], reader=GgufReader())
    module = checkpoint.module("model.layers.0.mlp.down_proj")
    part, columns = format.decode_part(module, slice(3, 9), range(40, 64))
    assert (part.shape, columns) == ((6, 32), range(8, 32))
    assert torch.equal(part.dequantized(), format.decode(module).dequantized()[3:9, 32:64])


def awq_tensors(scales):
    words = torch.randint(2**31, (K + K // 32, N // 8), generator=torch.Generator()).int()
    tensors = {"qweight": words[:K], "qzeros": words[K:], "scales": scales.T.half().contiguous()}
    return awq.Awq(awq.Config(group_size=32)), tensors


def mxfp4_tensors(scales):
    pairs = torch.randint(256, (N, K // 2), generator=torch.Generator()).byte()
    exponents = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    return fp8.Minifloats(fp8.Config()), {"weight": pairs, "weight_scale": exponents}


@pytest.mark.parametrize("rows", [slice(8, 24), torch.tensor([23, 9])])
@pytest.mark.parametrize("tensors_with", [awq_tensors, mxfp4_tensors])
def test_a_shard_reads_and_checks_only_its_own_scales(tmp_path, tensors_with, rows):
    scales = torch.full((N, K // 32), torch.nan)
    scales[8:24, 1:3] = torch.rand(16, 2, generator=torch.Generator()) + 1
    format, tensors = tensors_with(scales)
    save_file({f"proj.{name}": x for name, x in tensors.items()}, file := tmp_path / "weights")
    module = Checkpoint([file]).module("proj")
    part, columns = format.decode_part(module, rows, range(32, 96))
    assert columns == range(64)
    assert torch.equal(part.dequantized(), format.decode(module).dequantized()[rows, 32:96])
    with pytest.raises(StartupError, match=r"proj\.\w*scale.* holds NaN"):
        format.decode_part(module, rows, range(32, 128))
