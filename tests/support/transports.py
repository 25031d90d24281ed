"""One layer's KV cache goes from a rank to another over a real transport, without an engine."""

import socket
import time
from contextlib import closing
from threading import Thread
from typing import NamedTuple

import torch
from msgspec.structs import replace

from tests.support.kernels import cpu
from tests.support.kv_caches import blank_kv_cache
from tests.support.server import wait_for
from vllm_piton.kv_cache.spec import KVBlockShape
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.chunks import RankKVCache
from vllm_piton.kv_transfer.layer_bytes import AttentionLayer
from vllm_piton.kv_transfer.messages import UNSHARDED, Card, Directory, Fingerprint
from vllm_piton.kv_transfer.receiver import KVReceiver, KVSource, RecvRequest
from vllm_piton.kv_transfer.sender import KVSender, PrefillProgress, PromptInfo
from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.kv_transfer.store import EntryNames, Store
from vllm_piton.kv_transfer.transport import Endpoint, transport_class
from vllm_piton.parallel.context.partition import KVShard

IDENTITY = Fingerprint("model", "float32", "layout")
_TOKENS, _SHAPE = 64, KVBlockShape(32, 1, 32, 32, torch.float32)
_BLOCKS, _SLOTS = [[1, 2]], torch.arange(_TOKENS) + 32


class Seen(NamedTuple):
    # Each token's keys, and then each token's values.
    sent: list[bytes]
    received: list[bytes]
    # All bytes that others could read, by where they were.
    exposed: dict[str, bytes]


def _station(settings):
    layer = AttentionLayer(0, range(1), blank_kv_cache(cpu(), _SHAPE, 3), KVShard(), _SHAPE)
    cache = RankKVCache(cpu(), {0: layer}, KVShard())
    return Endpoint(
        settings, Secret.from_settings(settings), IDENTITY, cache, 0, ("127.0.0.1", 0), 256
    )


def _rows(station):
    parts = cpu().kv_transfer.read_tokens(station.kv_cache.layers[0].cache, _SHAPE, _SLOTS)
    return [row.contiguous().numpy().tobytes() for part in parts for row in part]


def _relay(listener, address, record):
    """Passes connections on to `address`, and records both directions."""

    def pump(source, target):
        try:
            while data := source.recv(1 << 16):
                record.extend(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
        except OSError:
            pass

    while True:
        try:
            near, _ = listener.accept()
        except OSError:
            return
        far = socket.create_connection(address)
        for ends in ((near, far), (far, near)):
            Thread(target=pump, args=ends, daemon=True).start()


def move_cache(extra):
    """`extra` is as `kv_connector_extra_config`."""
    settings = TransferSettings(**extra)
    first, second, kind = (
        _station(settings),
        _station(settings),
        transport_class(extra["transport"]),
    )
    random = list(torch.randn(2, _TOKENS, 1, 32))
    cpu().kv_transfer.write_tokens(first.cache.layers[0].cache, _SHAPE, _SLOTS, random)
    digests = first.secret.prefix_hashes(range(_TOKENS), first.segment, b"")
    offer, on_the_wire = PromptInfo(b"key", _TOKENS, digests), bytearray()
    with (
        closing(kind(first)) as prefill,
        closing(kind(second)) as decode,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        outbox, inbox = KVSender(first.cache, 30, True), KVReceiver(second.cache, decode, 60)
        address = prefill.listen(outbox)
        if not settings.has_store:
            Thread(target=_relay, args=[listener, address, on_the_wire], daemon=True).start()
            address = listener.getsockname()
        prefill.serve(Directory(IDENTITY, [replace(first.cache.rank_info, address=address)]))
        outbox.publish("request", offer, prefill.demand_for(offer))
        outbox.begin_step({"request": PrefillProgress(_BLOCKS, _TOKENS, (0,), (0,))}, True)
        if settings.has_store:
            beat = first.secret.derived(b"beat", address[0].encode())
            wait_for(lambda: prefill._store.exist([beat])[0])
        card = first.secret.seal_engine_token(Card(settings.transport, address))
        inbox.start(
            "request", RecvRequest(KVSource(offer.prompt_id, digests, card), _BLOCKS, [0], _TOKENS)
        )
        while not (outcomes := inbox.take_finished()):
            outbox.end_step()
            inbox.write_chunks(0.01)
            time.sleep(0.01)
        assert outcomes == {"request": None}, outcomes
        listener.shutdown(socket.SHUT_RDWR)

        exposed = {"wire": bytes(on_the_wire)}
        if settings.has_store:
            with closing(Store(settings)) as store:
                name = EntryNames.for_model(first.secret, IDENTITY).entry_name(
                    digests[0], 0, 0, UNSHARDED
                )
                exposed = {"store": store.get([name])[0]}
        elif settings.transport == "mooncake":
            for side, transport in {"prefill": prefill, "decode": decode}.items():
                exposed[f"{side} buffer"] = bytes(transport._pages.memory).rstrip(b"\0")
    return Seen(_rows(first), _rows(second), exposed)
