import torch

from tests.support.kernels import cpu, on
from vllm_piton import ops
from vllm_piton.cache.pages import PageShape
from vllm_piton.cache.pool import CachePool
from vllm_piton.devices.cpu.pages import view_pages

SHAPE = PageShape(64, 2, 32, 64, torch.float32)


def test_a_blocks_byte_ranges_are_exactly_what_writing_it_changes():
    memory = cpu().allocate(2 * 3 * cpu().page_bytes(SHAPE)).fill_(255)
    first, second = (view_pages(pages, SHAPE) for pages in memory.view(2, 3, -1))
    pool = CachePool([memory], {"first": first, "second": second}, 3)
    keys, values = torch.zeros(64, 2, 32), torch.zeros(64, 2, 64)
    on(cpu(), ops.write_cache, keys, values, *second, torch.arange(64, 128))

    expected = torch.full_like(memory, 255)
    for address, size in pool.byte_ranges(1, ["second"]):
        expected[address - memory.data_ptr() :][:size] = 0
    assert torch.equal(memory, expected)
    assert sum(size for _, size in pool.byte_ranges(1)) == 2 * cpu().page_bytes(SHAPE)
