"""The headers and the parts of GGUF files, sound and damaged."""

import re
import struct

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzzing import capped, many, spoiled_bytes
from tests.support.gguf_tensors import write_llama
from vllm_piton.errors import StartupError
from vllm_piton.quant.checkpoint import Checkpoint
from vllm_piton.quant.gguf.format import Gguf
from vllm_piton.quant.gguf.header import read_header
from vllm_piton.quant.gguf.reader import GgufReader


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("gguf") / "model.gguf", {"ffn_up": Type.IQ2_XXS})


def read_all(file):
    """Return every tensor of a model's checkpoint in float32."""
    checkpoint, format = Checkpoint([file], reader=GgufReader()), Gguf(torch.float32)
    values = {}
    for name, module in checkpoint.modules.items():
        if format.is_quantized(module):
            matrix = format.decode(module)
            values[name] = matrix if torch.is_tensor(matrix) else matrix.dequantized()
        else:
            values |= {x.name: checkpoint.reader.copy(x) for x in module.parts.values()}
    return values


def assert_refused(file, message, named=None):
    with pytest.raises(StartupError, match=message) as error:
        read_all(file)
    assert str(named or file) in str(error.value)


def test_the_header_is_what_the_gguf_package_reads(sound):
    header, reader = read_header(sound, with_vocabulary=True), gguf.GGUFReader(sound)
    fields = {key: x.contents() for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    assert header.metadata == fields
    assert [(x.name, x.type, x.shape, x.offset, x.nbytes) for x in header.tensors.values()] == [
        (x.name, x.tensor_type, tuple(x.shape[::-1]), x.data_offset, x.n_bytes)
        for x in reader.tensors
    ]


def test_a_type_without_a_kernel_is_widened(sound):
    (stored,) = (x for x in gguf.GGUFReader(sound).tensors if x.tensor_type == Type.IQ2_XXS)
    expected = torch.from_numpy(gguf.dequantize(stored.data, Type.IQ2_XXS))
    assert torch.equal(read_all(sound)["model.layers.0.mlp.up_proj"], expected)


def test_a_file_that_is_cut_anywhere_says_so(sound, tmp_path):
    content, file = sound.read_bytes(), tmp_path / "cut.gguf"
    for size in (*range(0, read_header(sound).size + 40, 7), len(content) - 1):
        file.write_bytes(content[:size])
        assert_refused(file, "is cut short")


def after(content, text, skipped=0):
    return content.index(text) + len(text) + skipped


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (lambda _: 0, b"<htm", "is no GGUF file"),
        (lambda _: 0, b"version https://git-lfs", "git lfs pull"),
        (lambda _: 4, struct.pack("<I", 1), "of version 1"),
        (lambda _: 4, struct.pack(">I", 3), "big-endian"),
        (lambda _: 8, struct.pack("<Q", 2**62), "tensors, and the limit is"),
        (lambda _: 16, struct.pack("<Q", 2**40), "keys, and the limit is"),
        (lambda _: 24, struct.pack("<Q", 2**63), "over 128 MiB long"),
        (lambda x: after(x, b"token_type", 8), struct.pack("<Q", 2**50), "items in"),
        (lambda x: after(x, b"attn_q.weight"), struct.pack("<I", 2**31), "dimensions"),
        (lambda x: after(x, b"attn_q.weight", 4), struct.pack("<Q", 33), "cannot have the shape"),
        (lambda x: after(x, b"attn_q.weight", 12), struct.pack("<Q", 2**62), "is cut short"),
        (lambda x: after(x, b"attn_q.weight", 20), struct.pack("<I", 999), "has the type 999"),
        (lambda x: after(x, b"attn_q.weight", 20), struct.pack("<I", Type.I8), "cannot decode"),
        (lambda x: after(x, b"head_count", 4), struct.pack("<I", 5), "does not fit the sizes"),
        (lambda x: after(x, b"blk.0.ffn_d"), b"x", "ffn_dxwn.weight', which Piton does not read"),
        (lambda x: len(x) - 34, b"\xff\xff", "NaN or infinity"),
    ],
)
def test_damage_gets_a_quick_error_that_names_the_file(sound, tmp_path, where, value, message):
    content, file = bytearray(sound.read_bytes()), tmp_path / "damaged.gguf"
    content[where(content) : where(content) + len(value)] = value
    file.write_bytes(content)
    with capped():
        assert_refused(file, re.escape(message))


def test_another_family_and_an_adapter_are_refused_by_name(tmp_path):
    assert_refused(write_llama(tmp_path / "a.gguf", architecture="rwkv7"), "architecture 'rwkv7'")
    adapter = write_llama(tmp_path / "b.gguf", metadata={"general.type": "adapter"})
    assert_refused(adapter, "of the type 'adapter'")


def test_any_part_opens_the_whole_and_a_missing_one_is_named(tmp_path):
    whole = read_all(write_llama(tmp_path / "whole.gguf"))
    write_llama(tmp_path / "m.gguf", split_max_tensors=4, small_first_shard=True)
    first, second, *_, last = sorted(tmp_path.glob("m-*"))
    for part in (first, last):
        joined = read_all(part)
        assert all(torch.equal(joined[name], x) for name, x in whole.items())
    second.rename(alone := tmp_path / "alone.gguf")
    assert_refused(first, "is missing. Download all 4 parts", second)
    assert_refused(alone, "is a part of a split model")
    second.write_bytes(last.read_bytes())
    assert_refused(first, "is not named as that part", second)


def test_a_file_that_changes_while_it_loads_is_refused(tmp_path):
    file, reader = write_llama(tmp_path / "model.gguf"), GgufReader()
    first, *_ = reader.add(file).values()
    file.write_bytes(b"")
    with pytest.raises(StartupError, match="changed while it was being loaded"):
        reader.view(first)


@many
@given(st.data())
def test_a_spoiled_header_is_read_or_refused(sound, data):
    content, size = sound.read_bytes(), read_header(sound).size
    header = bytearray(content[:size])
    # Overwriting keeps the rest in place, and so reaches the later checks.
    for _ in range(data.draw(st.integers(0, 3))):
        header[data.draw(st.integers(4, size - 1))] = data.draw(st.integers(0, 255))
    spoiled = data.draw(st.just(bytes(header)) | spoiled_bytes(bytes(header)))
    (file := sound.with_name("spoiled.gguf")).write_bytes(spoiled + content[size:])
    with capped(StartupError):
        read_header(file, with_vocabulary=True)
        read_all(file)
