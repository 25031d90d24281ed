"""`KVCachePool` changes exactly the bytes that the kernels use for a block."""

import torch

from tests.support.kernels import cpu, run_on
from vllm_piton import ops
from vllm_piton.devices.cpu.kv_cache import view_blocks
from vllm_piton.kv_cache.raw_blocks import KVCachePool
from vllm_piton.kv_cache.spec import KVBlockShape

SHAPE = KVBlockShape(64, 2, 32, 64, torch.float32)


def test_zeroing_a_block_changes_the_same_bytes_as_writing_it():
    memory = cpu().memory.allocate(2 * 3 * cpu().kv_cache.page_size_bytes(SHAPE)).fill_(255)
    first, second = (view_blocks(blocks, SHAPE) for blocks in memory.view(2, 3, -1))
    pool = KVCachePool([memory], {"first": first, "second": second}, 3)
    keys, values = torch.zeros(64, 2, 32), torch.zeros(64, 2, 64)
    for layer in (first, second):
        run_on(cpu(), ops.write_kv_cache, keys, values, *layer, torch.arange(64, 128))
    written = memory.clone()
    assert (written == 0).sum() == 2 * cpu().kv_cache.page_size_bytes(SHAPE)

    memory.fill_(255)
    pool.zero_blocks([1])
    assert torch.equal(memory, written)


def test_only_the_first_blocks_of_each_layer_are_touched():
    memory = cpu().memory.allocate(2 * 4 * cpu().kv_cache.page_size_bytes(SHAPE)).fill_(255)
    layers = {
        name: view_blocks(x, SHAPE) for name, x in zip("ab", memory.view(2, 4, -1), strict=True)
    }
    KVCachePool([memory], layers, 4).touch_first_blocks(memory.nbytes // 3)
    assert memory.view(2, 4, -1).amax(-1).tolist() == [[0, 0, 255, 255]] * 2
