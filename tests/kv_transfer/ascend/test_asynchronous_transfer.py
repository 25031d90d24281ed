"""KV transfer off the step thread, on the emulation of Ascend: its bytes, order and memory."""

import threading
import time
from contextlib import closing
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.ascend import streams
from tests.support.ascend.state import npu_state
from tests.support.kernels import cpu, run_on
from tests.support.npu import fresh_npu, npu  # noqa: F401
from vllm_piton import ops
from vllm_piton.kv_cache.spec import ConvChannels, KVBlockShape, LayerRegion, SSMStateShape
from vllm_piton.kv_transfer import receiver as receiver_module
from vllm_piton.kv_transfer.chunks import RankKVCache
from vllm_piton.kv_transfer.layer_bytes import AttentionLayer, SSMLayer
from vllm_piton.kv_transfer.messages import UNSHARDED, End, KVSlice, Refusal
from vllm_piton.kv_transfer.receiver import KVReceiver, KVSource, RecvRequest
from vllm_piton.kv_transfer.sender import KVSender, PrefillProgress, PromptInfo, SendStream
from vllm_piton.parallel.context.partition import KVShard

pytestmark = pytest.mark.ascend

NUM_TOKENS, BLOCK_IDS, NUM_BLOCKS = 150, [[3, 1]], 4
SLOTS = torch.cat((torch.arange(384, 512), torch.arange(128, 150)))
REQUEST = RecvRequest(KVSource(b"id", [], None), BLOCK_IDS, [0], NUM_TOKENS)
BF16, FP16 = torch.bfloat16, torch.float16
GQA = KVBlockShape(128, 4, 128, 128, BF16)
MLA = KVBlockShape(128, 1, 512, 64, BF16, is_mla=True)
NZ = KVBlockShape(128, 4, 128, 128, FP16)
CONV = ConvChannels(32, 4), ConvChannels(16, 2), ConvChannels(8, 1)
KINDS = {
    "gqa": ("A2", GQA),
    "int8": ("A2", KVBlockShape(128, 4, 128, 128, BF16, scaled_by="token")),
    "mla": ("A3", MLA),
    "dsa": ("A3", KVBlockShape(128, 1, 512, 64, BF16, is_dsa=True)),
    "dsa int8": ("A3", KVBlockShape(128, 1, 512, 64, BF16, scaled_by="token", is_dsa=True)),
    "indexer": ("A3", KVBlockShape(128, 1, 128, 0, BF16, is_dsa=True)),
    "indexer int8": ("A3", KVBlockShape(128, 1, 128, 0, BF16, scaled_by="token", is_dsa=True)),
    "ssm": ("A2", SSMStateShape(4, 64, torch.float32, 3, CONV, BF16)),
    "nz": ("310P", NZ),
}


def rank_cache(device, shape, num_layers=1):
    """Return a zeroed `RankKVCache`."""
    page = device.kv_cache.page_size_bytes(shape)
    regions = {i: LayerRegion(i * NUM_BLOCKS * page, page, shape) for i in range(num_layers)}
    pool = device.kv_cache.allocate(num_layers * NUM_BLOCKS * page, NUM_BLOCKS, regions)
    make = partial(SSMLayer, block_size=128) if isinstance(shape, SSMStateShape) else AttentionLayer
    heads = range(shape.num_heads)
    layers = {i: make(0, heads, cache, KVShard(), shape) for i, cache in pool.layers.items()}
    return RankKVCache(device, layers, KVShard())


def filled_on_cpu(shape, num_layers=1):
    """Return a `RankKVCache` of random values, which each of Ascend's layouts holds exactly."""
    cache, generator = rank_cache(cpu(), shape, num_layers), torch.Generator().manual_seed(0)
    for layer in cache.layers.values():
        if isinstance(shape, SSMStateShape):
            for view in layer.kv_cache.views:
                view.copy_(torch.randn(view.shape, generator=generator))
            continue
        tokens = NUM_TOKENS, shape.num_heads
        fields = [
            torch.randint(-127, 128, (*tokens, size // dtype.itemsize), generator=generator).to(
                dtype
            )
            for dtype, size in layer.fields[:2]
        ]
        if shape.scaled_by:
            fields[1][..., :1] = 127
            scales = 2.0 ** torch.randint(-4, 4, (*tokens, 2), generator=generator)
            fields.append(scales if shape.head_size_v else scales[..., :1].repeat(1, 1, 2))
        cpu().kv_transfer.stage_tokens(layer.kv_cache, shape, SLOTS, slice(None), fields)()
    return cache


def read(cache, layer=0, heads=None, start=0, stop=NUM_TOKENS):
    heads = heads or cache.layers[layer].heads
    return cache.read(KVSlice(layer, heads[0], heads[-1], start, stop), BLOCK_IDS, UNSHARDED)


def payload(cache, *arguments):
    return bytes(read(cache, *arguments).payload())


def stage(cache, frame):
    mask = np.ones(len(cache.entry_positions(frame.message)), bool)
    return cache.stage(frame.message, bytes(frame.payload()), BLOCK_IDS, mask)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_cache_keeps_the_cpus_bytes_without_a_wait_in_a_launch(kind):
    chip, shape = KINDS[kind]
    source, target = filled_on_cpu(shape), rank_cache(npu(chip), shape)
    # The last heads come first, as they may from a producer with more TP ranks.
    groups = [range(1, 4), range(1)] if shape.num_heads > 1 else [range(1)]
    npu_state.reset_counters()
    writes = [stage(target, read(source, 0, heads)) for heads in groups]
    assert not +npu_state.calls

    for write in writes:
        write()
    frames = [read(target, 0, heads) for heads in (None, *groups)]
    assert npu_state.syncs == npu_state.calls["blocking copy"] == 0
    assert set(+npu_state.aside) == {"copy_"}
    assert npu_state.aside["copy_"] >= len(writes) + len(frames)

    for frame, heads in zip(frames, (None, *groups), strict=True):
        assert bytes(frame.payload()) == payload(source, 0, heads)
        assert frame.num_bytes == len(frame.payload())


@pytest.mark.parametrize(("chip", "shape"), [("A2", GQA), ("A3", MLA), ("310P", NZ)])
def test_what_a_step_has_written_is_sent_as_the_cpu_sends_it(chip, shape):
    sizes = shape.head_size, shape.head_size_v
    rows = [torch.randn(NUM_TOKENS, shape.num_heads, size).to(shape.dtype) for size in sizes]
    on_cpu, on_npu = rank_cache(cpu(), shape), rank_cache(npu(chip), shape)
    run_on(cpu(), ops.write_kv_cache, *rows, *on_cpu.layers[0].kv_cache, SLOTS)
    keys, values, slots = on_npu.device.copies.upload(*rows, SLOTS)
    with ops.use_kernels(on_npu.device.kernels):
        ops.write_kv_cache(keys, values, *on_npu.layers[0].kv_cache, slots)

    expected = torch.cat(rows, dim=-1).transpose(0, 1).contiguous().view(torch.uint8)
    assert payload(on_npu) == payload(on_cpu) == expected.numpy().tobytes()


@pytest.mark.parametrize("kind", ["gqa", "dsa", "ssm", "nz"])
def test_a_block_may_be_reused_as_soon_as_its_read_is_launched(kind):
    chip, shape = KINDS[kind]
    source, cache = filled_on_cpu(shape), rank_cache(npu(chip), shape)
    stage(cache, read(source))()
    frame = read(cache)
    for view in cache.layers[0].kv_cache.views:
        view.zero_()
    assert bytes(frame.payload()) == payload(source)


def test_the_layers_of_a_chunk_share_one_upload_of_its_slots():
    source, cache = filled_on_cpu(GQA, 3), rank_cache(npu(), GQA, 3)
    npu_state.reset_counters()
    for layer in cache.layers:
        stage(cache, read(source, layer))()
        read(cache, layer)
    assert npu_state.calls["copy_"] - npu_state.aside["copy_"] == 1


@pytest.fixture
def cache():
    return rank_cache(npu(), GQA)


@pytest.fixture
def npu_runs(cache):
    """An event before which no other thread's wait for the NPU returns. This thread never waits."""
    runs, wait_for, step_thread = threading.Event(), streams.device.wait_for, threading.get_ident()

    def wait(clock):
        assert threading.get_ident() != step_thread
        assert runs.wait(20)
        wait_for(clock)

    with mock.patch.object(streams.device, "wait_for", wait):
        yield runs
        runs.set()


def publishing(cache, slices):
    """Return a sender in the step that computes a prompt, and a reader's stream."""
    sender, stream = KVSender(cache, 30, True), SendStream(b"id", slices)
    sender.start()
    sender.publish("request", PromptInfo(b"id", NUM_TOKENS, []), None)
    sender.add_stream(stream)
    sender.begin_step({"request": PrefillProgress(BLOCK_IDS, NUM_TOKENS, (0,), (0,))}, True)
    return sender, stream


def test_a_sender_starts_a_bounded_number_of_reads_ahead_of_the_npu(cache, npu_runs):
    source = filled_on_cpu(GQA)
    stage(cache, read(source))()
    slices = [KVSlice(0, 0, 3, at, at + 5) for at in range(0, NUM_TOKENS, 5)]
    sender, stream = publishing(cache, list(slices))
    with closing(sender):
        sender.layer_written(0)
        sender.end_step()
        assert stream.frames.empty()
        assert len(stream.remaining) == len(slices) - 16

        npu_runs.set()
        frames = [stream.frames.get(timeout=20) for _ in range(16)]
        wait_until(lambda: not sender.status().is_busy)
        sender.end_step()
        frames += [stream.frames.get(timeout=20) for _ in slices[16:]]
        assert stream.frames.get(timeout=20).message == End()
    for frame, part in zip(frames, slices, strict=True):
        assert bytes(frame.payload) == payload(source, 0, None, part.start, part.stop)


def test_a_producer_is_busy_until_the_npu_has_run_its_step(cache, npu_runs):
    sender, _ = publishing(cache, [])
    with closing(sender):
        sender.end_step()
        assert sender.status().is_busy
        npu_runs.set()
        wait_until(lambda: not sender.status().is_busy)


def test_a_copy_that_fails_reaches_the_reader_as_a_refusal(cache):
    sender, stream = publishing(cache, [KVSlice(0, 0, 3, 0, NUM_TOKENS)])
    failure = mock.patch.object(streams.device, "wait_for", side_effect=RuntimeError("507011"))
    with failure, closing(sender):
        sender.end_step()
        assert stream.frames.get(timeout=20).message == Refusal(
            "its KV cache cannot be read (507011)"
        )


class Chunks:
    """A transport that delivers a KV cache in six chunks, and counts those that were taken."""

    def __init__(self, source):
        self.frames = [read(source, 0, None, at, at + 25) for at in range(0, NUM_TOKENS, 25)]
        self.num_put = 0

    def receive(self, stream):
        for frame in self.frames:
            stream.put(frame.message, bytes(frame.payload()))
            self.num_put += 1


def receiving(cache, transport, max_staged):
    with mock.patch.object(receiver_module, "_MAX_STAGED_CHUNKS", max_staged):
        receiver = KVReceiver(cache, transport, 20)
    receiver.start("request", REQUEST)
    wait_until(lambda: transport.num_put == max_staged)
    return receiver


def finish(receiver):
    deadline = time.monotonic() + 20
    while not (finished := receiver.take_finished()):
        assert time.monotonic() < deadline
        receiver.write_chunks(1)
        time.sleep(0.005)
    return finished


def test_a_receiver_stages_no_more_until_the_npu_has_copied_the_earlier_chunks(cache, npu_runs):
    transport = Chunks(filled_on_cpu(GQA))
    receiver = receiving(cache, transport, max_staged=2)
    receiver.write_chunks(1)
    time.sleep(0.3)
    assert (transport.num_put, receiver.take_finished()) == (2, {})
    npu_runs.set()
    assert finish(receiver) == {"request": None}


def test_a_cancelled_load_writes_nothing_and_leaves_its_pinned_memory_to_the_next(cache):
    source = filled_on_cpu(GQA)
    receiver = receiving(cache, Chunks(source), max_staged=2)
    receiver.cancel("request")
    assert finish(receiver) == {"request": None}
    assert not any(payload(cache))

    receiver.start("next", REQUEST)
    assert finish(receiver) == {"next": None}
    assert payload(cache) == payload(source)
