"""`KVSender` reads only what has been written."""

import torch

from tests.support.kernels import cpu
from tests.support.kv_caches import blank_kv_cache
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.kv_transfer.chunks import RankKVCache
from vllm_piton.kv_transfer.layer_bytes import AttentionLayer
from vllm_piton.kv_transfer.messages import KVSlice
from vllm_piton.kv_transfer.sender import KVSender, PrefillProgress, PromptInfo, SendStream
from vllm_piton.parallel.context.partition import KVShard


def test_a_prompt_that_resumes_in_other_blocks_waits_for_each_layer_again():
    shape = KVBlockShape(32, 1, 32, 32, torch.float32)
    layer = AttentionLayer(0, range(1), blank_kv_cache(cpu(), shape, 3), KVShard(), shape)
    sender = KVSender(RankKVCache(cpu(), {0: layer, 1: layer}, KVShard()), 30, True)
    sender.publish("request", PromptInfo(b"id", 64, []), None)
    sender.begin_step({"request": PrefillProgress([[1]], 32, (0,), (0,))}, True)
    sender.end_step()
    sender.add_stream(stream := SendStream(b"id", [KVSlice(x, 0, 0, 0, 64) for x in (0, 1)]))
    sender.begin_step({"request": PrefillProgress([[2]], 32, (0,), (0,), 1)}, True)
    sender.layer_written(0)
    assert stream.frames.get_nowait().message.part == KVSlice(0, 0, 0, 0, 32)
    assert stream.frames.empty()
