"""Self-tests of block-sparse attention: the selection of blocks, and attention to them."""

from typing import Any, Literal

import torch
from torch import Tensor

from vllm_piton import ops
from vllm_piton.attention_metadata.block_sparse import BlockSelection
from vllm_piton.kv_cache.spec import KVBlockShape, LayerRegion
from vllm_piton.selftest.attention import BLOCK_SIZE, KVContext
from vllm_piton.selftest.compare import Bench, Outcome, Pair, on_host

# Each token's request index, and the length of its context. The run is a prefill chunk.
_INDEXED = (0, 1), (1, 384), (0, 385), *((2, n) for n in range(1140, 1170)), (1, 1280), (0, 700)
_ATTENDING = (0, 1), (0, 128), (1, 129), (1, 256), (1, 257), (1, 258), (0, 384), (1, 300)
_BLOCKS_PER_REQUEST = 10


def _columns(tokens: Any) -> list[Tensor]:
    return [torch.tensor(values).int() for values in zip(*tokens, strict=True)]


def block_topk(
    bench: Bench,
    int8: bool = False,
    num_heads: int = 2,
    head_size: int = 128,
    selection: BlockSelection = BlockSelection(128, 3, 1),  # noqa: B008  # It is a tuple.
) -> Outcome:
    """Check the selected blocks by their scores, since near ties may swap places."""
    shape = KVBlockShape(
        BLOCK_SIZE, 1, head_size, 0, bench.dtype, True, "token" if int8 else None, True
    )
    num_blocks = 1 + 3 * _BLOCKS_PER_REQUEST
    page_size_bytes = bench.device.kv_cache.page_size_bytes(shape)
    pool = bench.device.kv_cache.allocate(
        num_blocks * page_size_bytes, num_blocks, {"": LayerRegion(0, page_size_bytes, shape)}
    )
    entries = num_blocks, BLOCK_SIZE, 1
    reference = torch.zeros(*entries, head_size, dtype=shape.stored_dtype)
    scales = torch.zeros(*entries, 2) if int8 else None
    cache = list(map(Pair, pool.layers[""].dsa_args, (reference, None, scales)))
    table = 1 + torch.randperm(num_blocks - 1, generator=bench.generator).view(3, -1).int()
    slots = (table[:, :, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()
    # With positive keys, all scores of the first head are negative.
    keys = bench.normal(len(slots), 1, head_size).abs()
    bench.run(ops.write_dsa_cache, keys, None, *cache, slots)
    query = bench.normal(len(_INDEXED), num_heads, head_size)
    query[:, 0] = -query[:, 0].abs()

    (block_size, top_k, num_local_blocks), (req_indices, lengths) = selection, _columns(_INDEXED)
    where = cache[0], cache[2], req_indices, lengths, table
    topk_blocks = bench.run(ops.block_topk, query, *where, block_size, num_local_blocks, top_k)
    by_key = query.float() @ keys.view(3, -1, head_size)[req_indices].float().mT
    scores = by_key.unflatten(2, (-1, block_size)).amax(3)
    first_local = (lengths[:, None, None] - 1) // block_size - num_local_blocks + 1

    def described(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sorted scores, the local blocks and the padding, and where the list rises."""
        blocks = blocks.cpu()
        picked = scores.gather(2, blocks.long().clamp(min=0)).sort().values
        fixed = blocks.masked_fill((blocks >= 0) & (blocks < first_local), -2)
        return picked, fixed, (blocks.diff(prepend=blocks[..., :1]) > 0).int()

    return bench.compare([Pair(*map(described, topk_blocks))], 0.01 * int8)


def block_sparse_attention(
    bench: Bench,
    num_heads: int = 4,
    num_kv_heads: int = 2,
    head_size: int = 128,
    scaled_by: Literal["token", "channel"] | None = None,
    block_size: int = BLOCK_SIZE,
) -> Outcome:
    """Check attention to each token's own block, and to a random earlier one for each KV head."""
    shape = KVBlockShape(
        BLOCK_SIZE, num_kv_heads, head_size, head_size, bench.dtype, scaled_by=scaled_by
    )
    context = KVContext(bench, shape, ((1, 384), (1, 300)))
    bench.run(ops.write_kv_cache, context.keys, context.values, *context.cache, context.slots)
    req_indices, lengths = _columns(_ATTENDING)
    selection = BlockSelection(block_size, 2, 1)
    num_keys = torch.tensor([selection.num_keys(n - 1) for n in lengths.tolist()]).int()
    last = ((lengths - 1) // block_size)[:, None].expand(-1, num_kv_heads)
    earlier = (torch.rand(last.shape, generator=bench.generator) * last).int()
    topk_blocks = torch.stack((earlier, last.masked_fill(last == 0, -1)), dim=2)

    query = bench.normal(len(lengths), num_heads, head_size)
    out = bench.both(torch.zeros_like(query))
    where = *context.cache, req_indices, on_host(num_keys), context.requests[2], topk_blocks
    bench.run(ops.block_sparse_attention, out, query, *where, block_size, 1.5 * head_size**-0.5)
    return bench.compare([out])
