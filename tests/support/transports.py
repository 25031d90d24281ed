"""Sends one layer's KV cache between two ranks over a real KV transport, without an engine."""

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
from vllm_piton.kv_transfer.messages import UNSHARDED, Directory, EngineToken, Fingerprint
from vllm_piton.kv_transfer.receiver import KVReceiver, KVSource, RecvRequest
from vllm_piton.kv_transfer.sender import KVSender, PrefillProgress, PromptInfo
from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.kv_transfer.store.interface import EntryName, EntryNames
from vllm_piton.kv_transfer.transport import Endpoint, transport_class
from vllm_piton.parallel.context.partition import KVShard

FINGERPRINT = Fingerprint("model", "float32", "layout")
_NUM_TOKENS, _SHAPE = 64, KVBlockShape(32, 1, 32, 32, torch.float32)
_BLOCK_IDS, _SLOT_MAPPING = [[1, 2]], torch.arange(_NUM_TOKENS) + 32


class TransferRecord(NamedTuple):
    """What one KV transfer sent, delivered, and exposed on the way."""

    # Each token's K, and then each token's V.
    sent: list[bytes]
    received: list[bytes]
    # All the bytes that an observer could read, by location.
    exposed: dict[str, bytes]


def _endpoint(settings):
    layer = AttentionLayer(0, range(1), blank_kv_cache(cpu(), _SHAPE, 3), KVShard(), _SHAPE)
    kv_cache = RankKVCache(cpu(), {0: layer}, KVShard())
    return Endpoint(
        settings, Secret.from_settings(settings), FINGERPRINT, kv_cache, 0, ("127.0.0.1", 0), 256
    )


def _kv_bytes(endpoint):
    parts = cpu().kv_transfer.read_tokens(
        endpoint.kv_cache.layers[0].kv_cache, _SHAPE, _SLOT_MAPPING, slice(0, 1)
    )()
    return [token.contiguous().numpy().tobytes() for part in parts for token in part]


def _relay(listener, address, record):
    """Forward connections to `address`, and record the bytes of both directions."""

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
            client, _ = listener.accept()
        except OSError:
            return
        server = socket.create_connection(address)
        for ends in ((client, server), (server, client)):
            Thread(target=pump, args=ends, daemon=True).start()


def transfer_kv_cache(extra):
    """Transfer a random KV cache, with `extra` as `kv_connector_extra_config`."""
    settings = TransferSettings(**extra)
    producer, consumer = _endpoint(settings), _endpoint(settings)
    transport_cls = transport_class(extra["transport"])
    keys_and_values = list(torch.randn(2, _NUM_TOKENS, 1, 32))
    cpu().kv_transfer.stage_tokens(
        producer.kv_cache.layers[0].kv_cache, _SHAPE, _SLOT_MAPPING, slice(0, 1), keys_and_values
    )()
    hashes = producer.secret.token_chain(range(_NUM_TOKENS), producer.segment_size, b"").hashes
    prompt, on_the_wire = PromptInfo(b"key", _NUM_TOKENS, hashes), bytearray()
    with (
        closing(transport_cls(producer)) as prefill,
        closing(transport_cls(consumer)) as decode,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        sender, receiver = (
            KVSender(producer.kv_cache, 30, True),
            KVReceiver(consumer.kv_cache, decode, 60),
        )
        address = prefill.listen(sender)
        if not settings.has_store:
            Thread(target=_relay, args=[listener, address, on_the_wire], daemon=True).start()
            address = listener.getsockname()
        prefill.serve(
            Directory(FINGERPRINT, [replace(producer.kv_cache.rank_info, address=address)])
        )
        sender.publish("request", prompt, prefill.push(prompt))
        sender.begin_step({"request": PrefillProgress(_BLOCK_IDS, _NUM_TOKENS, (0,), (0,))}, True)
        if settings.has_store:
            heartbeat = producer.secret.derive_key(b"beat", address[0].encode())
            wait_for(lambda: prefill.store.exist([EntryName(heartbeat)])[0])
        engine_token = producer.secret.seal_engine_token(EngineToken(settings.transport, address))
        receiver.start(
            "request",
            RecvRequest(
                KVSource(prompt.prompt_id, hashes, engine_token), _BLOCK_IDS, [0], _NUM_TOKENS
            ),
        )
        while not (finished := receiver.take_finished()):
            sender.end_step()
            receiver.write_chunks(0.01)
            time.sleep(0.01)
        assert finished == {"request": None}, finished
        listener.shutdown(socket.SHUT_RDWR)

        exposed = {"wire": bytes(on_the_wire)}
        if settings.has_store:
            names = EntryNames.for_model(producer.secret, FINGERPRINT)
            (of_segment,) = names.entry_names(hashes, 0, [range(1)], UNSHARDED)
            exposed = {"store": decode.store.get(of_segment)[0]}
        elif settings.transport == "mooncake":
            for side, transport in {"prefill": prefill, "decode": decode}.items():
                exposed[f"{side} buffer"] = bytes(transport._pages.memory).rstrip(b"\0")
    return TransferRecord(_kv_bytes(producer), _kv_bytes(consumer), exposed)
