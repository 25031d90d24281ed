"""A rank's KV cache goes through a store on disk and comes back bit for bit, or fails in time."""

import os
import subprocess
import sys
import time
from contextlib import closing

import pytest
import torch

from tests.support.disks import packs_in
from tests.support.kernels import assert_same_bits, cpu, normal
from tests.support.kv_caches import blank_kv_cache
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.chunks import RankKVCache
from vllm_piton.kv_transfer.layer_bytes import AttentionLayer
from vllm_piton.kv_transfer.local import LocalTransport
from vllm_piton.kv_transfer.messages import Directory, Fingerprint
from vllm_piton.kv_transfer.receiver import KVReceiver, KVSource, RecvRequest
from vllm_piton.kv_transfer.sender import KVSender, PrefillProgress, PromptInfo
from vllm_piton.kv_transfer.settings import LOCAL, parse_transfer_settings
from vllm_piton.kv_transfer.transport import Endpoint
from vllm_piton.parallel.context.partition import KVShard

NUM_TOKENS, FINGERPRINT = 790, Fingerprint("model", "dtype", "layout")
BLOCK_IDS, SLOTS = [list(range(1, 26))], torch.arange(NUM_TOKENS) + 32


def endpoint_on(folder, shape, num_layers, joins_heads):
    local = {"tiers": {"disk": {"folder": str(folder), "max_bytes": 1 << 30}}, "release": ""}
    settings = parse_transfer_settings({LOCAL: local, "timeout": 1})
    heads = range(shape.num_heads)
    layers = {
        index: AttentionLayer(0, heads, blank_kv_cache(cpu(), shape, 26), KVShard(), shape)
        for index in range(num_layers)
    }
    kv_cache = RankKVCache(cpu(), layers, KVShard(), joins_heads=joins_heads)
    return Endpoint(settings, Secret(bytes(32)), FINGERPRINT, kv_cache, 0, ("", 0), 256)


def store_random_prefix(endpoint):
    """Return its hashes, and each layer's keys and values."""
    generator, contents = torch.Generator(), []
    for layer in endpoint.kv_cache.layers.values():
        shape = layer.shape
        sizes = 2, NUM_TOKENS, shape.num_heads, shape.head_size
        contents.append(parts := list(normal(generator, *sizes, dtype=shape.dtype)))
        cpu().kv_transfer.stage_tokens(layer.kv_cache, shape, SLOTS, slice(None), parts)()
    hashes = endpoint.secret.token_chain(range(NUM_TOKENS), 256, b"").hashes
    prompt, sender = PromptInfo(b"id", NUM_TOKENS, hashes, False), KVSender(endpoint.kv_cache, 5, 1)
    with closing(LocalTransport(endpoint)) as transport:
        transport.serve(Directory(FINGERPRINT, [endpoint.kv_cache.rank_info]))
        sender.publish("request", prompt, transport.push(prompt))
        sender.begin_step({"request": PrefillProgress(BLOCK_IDS, NUM_TOKENS, (0,), (0,))}, True)
        while not sender.take_done():
            sender.end_step()
            time.sleep(0.001)
    return hashes, contents


def load(endpoint, hashes, start=0, seconds_per_get=0):
    """Return the cause of the load's failure, or None."""
    with closing(LocalTransport(endpoint)) as transport:
        get = transport.store.get
        transport.store.get = lambda names: time.sleep(seconds_per_get) or get(names)
        receiver = KVReceiver(endpoint.kv_cache, transport, endpoint.settings.timeout)
        source = KVSource(b"id", hashes, None)
        receiver.start("request", RecvRequest(source, BLOCK_IDS, [start], NUM_TOKENS))
        while not (finished := receiver.take_finished()):
            receiver.await_chunks(0.1)
        # This waits for what the load has discarded.
        transport.store.exist([])
    return finished["request"]


@pytest.mark.parametrize("joins_heads", [True, False])
@pytest.mark.parametrize(
    "shape",
    # With all its heads, a segment of the second is larger than a frame between two servers.
    [KVBlockShape(32, 3, 7, 7, torch.float16), KVBlockShape(32, 40, 128, 128, torch.bfloat16)],
)
def test_a_prefix_is_loaded_from_any_token_on(tmp_path, shape, joins_heads):
    writer, reader = (endpoint_on(tmp_path, shape, 2, joins_heads) for _ in range(2))
    hashes, contents = store_random_prefix(writer)
    assert load(reader, hashes, start=288) is None
    for layer, written in zip(reader.kv_cache.layers.values(), contents, strict=True):
        loaded = cpu().kv_transfer.read_tokens(layer.kv_cache, shape, SLOTS, slice(None))()
        for part, expected in zip(loaded, written, strict=True):
            assert_same_bits(part[288:], expected[288:])
            assert part[:288].isnan().all()


def test_a_load_that_trickles_is_given_up_though_it_is_never_silent_for_long(tmp_path):
    endpoint = endpoint_on(tmp_path, KVBlockShape(32, 1, 8, 8, torch.float32), 12, True)
    hashes, _ = store_random_prefix(endpoint)
    assert load(endpoint, hashes) is None
    assert load(endpoint, hashes, seconds_per_get=0.3) == "the store is too slow"


@pytest.mark.parametrize("damage", [os.unlink, lambda x: x.write_bytes(bytes(x.stat().st_size))])
def test_one_failed_load_heals_a_prefix_with_many_damaged_files(tmp_path, damage):
    endpoint = endpoint_on(tmp_path, KVBlockShape(32, 10, 128, 128, torch.float32), 6, True)
    hashes, _ = store_random_prefix(endpoint)
    assert len(packs_in(tmp_path)) > 4
    for file in packs_in(tmp_path):
        damage(file)
    assert load(endpoint, hashes)
    store_random_prefix(endpoint)
    assert load(endpoint, hashes) is None


def test_a_call_that_hangs_does_not_keep_the_process_alive():
    program = """if True:
        import threading
        from vllm_piton.kv_transfer.store.daemons import DaemonPool
        pool = DaemonPool(2, "test")
        pool.submit(threading.Event().wait)
        print(pool.submit(lambda: 1 / 0).exception())
    """
    assert (
        subprocess.check_output([sys.executable, "-c", program], timeout=60)
        == b"division by zero\n"
    )
