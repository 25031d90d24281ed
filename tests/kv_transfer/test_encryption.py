"""KV data is readable only with the servers' token, and version 1 is never misread."""

import socket
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.support.cluster import clean_processes
from tests.support.disaggregation import transport_setup
from tests.support.transports import IDENTITY, move_cache
from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.auth import TOKEN_VARIABLE, Secret
from vllm_piton.kv_transfer.connection import Connection
from vllm_piton.kv_transfer.messages import UNSHARDED, Directory, End, Pending, RankInfo
from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.kv_transfer.store import EntryNames, Store
from vllm_piton.kv_transfer.store_lookup import StoreLookup

full = pytest.mark.full
SECRET, DIRECTORY = (
    Secret(bytes(range(32))),
    Directory(IDENTITY, [RankInfo(UNSHARDED, {0: (0, 0)})]),
)

# What wire version 1 writes with this token. The entry is layer 0 of the tokens 1, 2.
V1_TOKEN = "the token of version 1"
V1_CARD = (
    "UElUTgEALwAAAAAAAAAy1S0bO_1rjkMWsd3ymybwg6R0eXBlpENhcmSpdHJhbnNwb3J0o3RjcKdhZGRyZXNzkqkxMjcuMC4w"
    "LjHNOPM="
)
V1_CHALLENGE = bytes.fromhex(
    "5049544e010028000000000000002527960fc8728687b662f6feed758deb82a474797065a94368616c6c656e6765a5"
    "6e6f6e6365c41000000000000000000000000000000000"
)
V1_NAME = bytes.fromhex("4b72b02a961dbfdc55406ee56719013dab6b883652ba33d6b3840d545b5596f2")
V1_ENTRY = bytes.fromhex(
    "5049544e0100240000000f0000000406b8af9cee85ddcabed9bb947055a483a474797065a650617263656ca4706172"
    "74950000000002a673686172647391930001016b65797320616e642076616c756573"
)
V1_REFUSAL = "has wire version 1, and this one 2: run the same release of Piton on both"


@pytest.mark.parametrize(
    ("transport", "places"),
    [
        ("tcp", ["wire"]),
        pytest.param("mooncake", ["prefill buffer", "decode buffer"], marks=full),
        pytest.param("datasystem", ["store"], marks=full),
    ],
)
def test_the_cache_arrives_whole_and_is_plain_nowhere_on_its_way(transport, places):
    with transport_setup(transport) as over:
        if enter_network := over.options.get("prepare"):
            with (
                clean_processes() as context,
                ProcessPoolExecutor(1, context, enter_network) as pool,
            ):
                seen = pool.submit(move_cache, over.extra).result()
        else:
            seen = move_cache(over.extra)
    assert seen.received == seen.sent
    assert all(len(seen.exposed[place]) > sum(map(len, seen.sent)) for place in places)
    for place, data in seen.exposed.items():
        readable = sum(row[:16] in data for row in seen.sent)
        assert (place, readable, b"Parcel" in data) == (place, 0, False)


@contextmanager
def sockets():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as near,
        listener.accept()[0] as far,
    ):
        yield near, far


@contextmanager
def greeted():
    """A caller and a listener, each with its socket."""
    with sockets() as (near, far), ThreadPoolExecutor() as pool:
        caller, listener = Connection(near, SECRET, 10), Connection(far, SECRET, 10)
        greeting = pool.submit(caller.handshake, IDENTITY)
        listener.accept_handshake()
        listener.send_message(DIRECTORY)
        greeting.result()
        yield caller, near, listener, far


def taken_from(stream):
    """The next frame's bytes."""
    head = stream.recv(wire.HEADER.size, socket.MSG_WAITALL | socket.MSG_PEEK)
    return stream.recv(wire.frame_size(head), socket.MSG_WAITALL)


@pytest.mark.parametrize(
    "fault", ["repeated", "out of order", "sent back", "of another connection"]
)
def test_a_frame_counts_only_in_its_own_place(fault):
    with greeted() as (caller, near, listener, far), greeted() as (other, _, _, other_far):
        frames = []
        for message in (Pending(), End()):
            listener.send_message(message)
            frames.append(taken_from(near))
        reader, writer, data = {
            "repeated": (caller, far, frames[0]),
            "out of order": (caller, far, frames[1]),
            "sent back": (listener, near, frames[0]),
            "of another connection": (other, other_far, frames[0]),
        }[fault]
        if fault == "repeated":
            far.sendall(frames[0])
            assert caller.receive().message == Pending()
        elif fault == "sent back":
            # Both directions are then at their second frame.
            caller.send_message(Pending())
            listener.receive()
        writer.sendall(data)
        with pytest.raises(TransferError, match="cannot be decrypted"):
            reader.receive()


def test_a_version_1_server_is_refused_by_name_and_can_name_this_one(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, V1_TOKEN)
    secret = Secret.from_settings(TransferSettings())
    with pytest.raises(TransferError, match=V1_REFUSAL):
        secret.open_engine_token(V1_CARD, "tcp")
    with sockets() as (near, far):
        far.sendall(V1_CHALLENGE)
        with pytest.raises(TransferError, match=V1_REFUSAL):
            Connection(near, secret, 10).handshake(IDENTITY)
    with sockets() as (near, far):
        near.sendall(V1_CHALLENGE)
        with pytest.raises(TransferError, match=V1_REFUSAL):
            Connection(far, secret, 10).accept_handshake()
        # Version 1 reads 30 bytes, and refuses by the number that follows the magic.
        head = near.recv(30, socket.MSG_WAITALL)
        assert (len(head), head[:6]) == (30, b"PITN\2\0")


def test_a_version_1_entry_has_another_name_and_is_never_read(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, V1_TOKEN)
    secret = Secret.from_settings(TransferSettings())
    (digest,) = secret.prefix_hashes([1, 2], 256, b"")
    assert EntryNames.for_model(secret, IDENTITY).entry_name(digest, 0, 0, UNSHARDED) != V1_NAME
    with pytest.raises(TransferError, match=V1_REFUSAL):
        wire.decode(V1_NAME, V1_ENTRY)


@full
def test_a_version_1_entry_in_a_store_is_a_miss(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, V1_TOKEN)
    with transport_setup("datasystem") as over:
        settings = TransferSettings(**over.extra)
        secret = Secret.from_settings(settings)
        digests = secret.prefix_hashes([1, 2], 256, b"")
        with (
            closing(Store(settings)) as store,
            closing(StoreLookup(settings, DIRECTORY, [0], 256)) as catalog,
        ):
            store.put({V1_NAME: V1_ENTRY})
            assert catalog._longest_prefix(digests, 2, UNSHARDED) == 0
            store.put(
                {
                    EntryNames.for_model(secret, IDENTITY).entry_name(
                        digests[0], 0, 0, UNSHARDED
                    ): b"any"
                }
            )
            assert catalog._longest_prefix(digests, 2, UNSHARDED) == 2
