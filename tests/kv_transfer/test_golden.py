"""Wire version 2 never changes: messages, handshake, engine tokens and store names, byte for byte.

`golden_v2.json` was recorded from an earlier build. Do not regenerate it: raise `wire.VERSION`.
"""

import json
import secrets
import socket
from pathlib import Path
from typing import get_args

from msgspec import msgpack

from vllm_piton.kv_transfer import messages as m
from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.connection import Connection
from vllm_piton.kv_transfer.store import remote
from vllm_piton.kv_transfer.store.interface import EntryNames

GOLDEN = json.loads(Path(__file__).with_name("golden_v2.json").read_text())
SECRET, PROMPT_ID, SHARD = Secret(bytes(range(32))), b"id", (1, 2, 8)
SLICE, FINGERPRINT = m.KVSlice(3, 0, 1, 32, 34), m.Fingerprint("m", "d", "l")
DIRECTORY = m.Directory(FINGERPRINT, [m.RankInfo(SHARD, {0: (0, 1)}, ("h", 9), frozenset([0]))])
ENGINE_TOKEN = m.EngineToken("tcp", ("h", 9))
MESSAGES = [
    ENGINE_TOKEN,
    m.Challenge(b"n"),
    m.Hello(b"n", FINGERPRINT),
    DIRECTORY,
    m.ReadRequest(PROMPT_ID, [SLICE], SHARD, True),
    m.Release(PROMPT_ID, False),
    m.LeaseRenewal([PROMPT_ID]),
    m.KVChunk(SLICE, [SHARD]),
    m.BufferedChunk("s", 1, 2, b"k" * 32),
    m.ChunkAck(),
    m.Pending(),
    m.End(),
    m.Refusal("r"),
    m.Heartbeat(1, DIRECTORY, m.ProducerStatus(2, 1, True, frozenset([PROMPT_ID]))),
]


def test_every_message_encodes_to_and_decodes_from_its_recorded_bytes():
    assert set(map(type, MESSAGES)) == set(get_args(m.Message))
    for message, recorded in zip(MESSAGES, map(bytes.fromhex, GOLDEN["messages"]), strict=True):
        assert msgpack.encode(message) == recorded
        assert msgpack.decode(recorded, type=m.Message) == message


def test_an_engine_token_is_sealed_to_the_recorded_string():
    assert SECRET.seal_engine_token(ENGINE_TOKEN) == GOLDEN["engine_token"]


def test_prefix_hashes_and_store_entry_names_are_the_recorded_ones():
    hashes = SECRET.token_chain([1, 2, 3], 2, b"salt").hashes
    assert [prefix_hash.hex() for prefix_hash in hashes] == GOLDEN["prefix_hashes"]
    names = EntryNames.for_model(SECRET, FINGERPRINT)
    _, (_, name) = names.entry_names(hashes, 3, [range(1), range(1, 2)], SHARD)
    assert name.key.hex() == GOLDEN["entry_name"]
    assert remote._public_names([name]) == [GOLDEN["public_name"]]


def test_a_consumer_completes_the_recorded_handshake(monkeypatch):
    # The recording has zeros for all nonces and salts.
    monkeypatch.setattr(secrets, "token_bytes", bytes)
    expected = bytes.fromhex(GOLDEN["consumer_handshake"])
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as consumer,
        listener.accept()[0] as producer,
    ):
        producer.sendall(bytes.fromhex(GOLDEN["producer_handshake"]))
        assert Connection(consumer, SECRET, 10).handshake(FINGERPRINT) == DIRECTORY
        consumer.shutdown(socket.SHUT_WR)
        assert producer.recv(2 * len(expected), socket.MSG_WAITALL) == expected
