"""`StagingBuffer`: Python's writes reach a tensor whose address stays the same."""

import pytest
import torch

from vllm_piton.batch.staging_buffer import StagingBuffer


@pytest.mark.parametrize(
    ("typecode", "dtype", "value"),
    [("i", torch.int32, -(2**31)), ("q", torch.int64, 2**63 - 1), ("f", torch.float32, 0.25)],
)
def test_a_write_at_an_offset_shows_in_the_same_tensor(typecode, dtype, value):
    buffer = StagingBuffer(typecode, 4)
    tensor = buffer.tensor
    buffer.write([value, 1], offset=1)
    assert (tensor.dtype, tensor.tolist()) == (dtype, [0, value, 1, 0])


def test_a_write_overwrites_only_the_start_of_a_buffer():
    buffer = StagingBuffer("i", 4)
    buffer.write([1, 2, 3])
    buffer.write([9])
    assert buffer.tensor.tolist() == [9, 2, 3, 0]


def test_a_write_beyond_the_end_raises():
    with pytest.raises(ValueError, match="memoryview"):
        StagingBuffer("i", 2).write([1, 2], offset=1)
