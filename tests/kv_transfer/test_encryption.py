"""KV data is readable only with the transfer token, and wire version 1 is never misread."""

import socket
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.support.cluster import clean_processes
from tests.support.disaggregation import transport_setup
from tests.support.transports import FINGERPRINT, transfer_kv_cache
from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.auth import TOKEN_VARIABLE, Secret
from vllm_piton.kv_transfer.connection import Connection
from vllm_piton.kv_transfer.messages import UNSHARDED, Directory, End, Pending, RankInfo
from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.kv_transfer.store.interface import EntryName, EntryNames
from vllm_piton.kv_transfer.store.lookup import StoreGeometry, StoreLookup
from vllm_piton.kv_transfer.store.tiers import TieredStore
from vllm_piton.kv_transfer.transport import transport_class

full = pytest.mark.full
SECRET, DIRECTORY = (
    Secret(bytes(range(32))),
    Directory(FINGERPRINT, [RankInfo(UNSHARDED, {0: (0, 0)})]),
)

# What wire version 1 writes with this token. The entry is layer 0 of the tokens 1, 2.
V1_TOKEN = "the token of version 1"
V1_ENGINE_TOKEN = (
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
def test_the_kv_cache_arrives_intact_and_is_never_plaintext_in_transit(transport, places):
    with transport_setup(transport) as setup:
        if enter_network := setup.options.get("prepare"):
            with (
                clean_processes() as context,
                ProcessPoolExecutor(1, context, enter_network) as pool,
            ):
                record = pool.submit(transfer_kv_cache, setup.extra).result()
        else:
            record = transfer_kv_cache(setup.extra)
    assert record.received == record.sent
    assert all(len(record.exposed[place]) > sum(map(len, record.sent)) for place in places)
    for place, data in record.exposed.items():
        readable = sum(token[:16] in data for token in record.sent)
        # "Parcel" is the tag of a `KVChunk`.
        assert (place, readable, b"Parcel" in data) == (place, 0, False)


@contextmanager
def sockets():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as caller_socket,
        listener.accept()[0] as listener_socket,
    ):
        yield caller_socket, listener_socket


@contextmanager
def handshaken():
    """Yield a caller and a listener after their handshake, each followed by its socket."""
    with sockets() as (caller_socket, listener_socket), ThreadPoolExecutor() as pool:
        caller, listener = (
            Connection(caller_socket, SECRET, 10),
            Connection(listener_socket, SECRET, 10),
        )
        handshake = pool.submit(caller.handshake, FINGERPRINT)
        listener.accept_handshake()
        listener.send_message(DIRECTORY)
        handshake.result()
        yield caller, caller_socket, listener, listener_socket


def read_raw_frame(stream):
    """Take the next frame off a socket, without decrypting it."""
    header = stream.recv(wire.HEADER.size, socket.MSG_WAITALL | socket.MSG_PEEK)
    return stream.recv(wire.frame_size(header), socket.MSG_WAITALL)


@pytest.mark.parametrize("fault", ["replayed", "reordered", "reflected", "from another connection"])
def test_a_frame_is_valid_only_at_its_position_in_its_connection(fault):
    with (
        handshaken() as (caller, caller_socket, listener, listener_socket),
        handshaken() as (other, _, _, other_listener_socket),
    ):
        frames = []
        for message in (Pending(), End()):
            listener.send_message(message)
            frames.append(read_raw_frame(caller_socket))
        reader, writer, data = {
            "replayed": (caller, listener_socket, frames[0]),
            "reordered": (caller, listener_socket, frames[1]),
            "reflected": (listener, caller_socket, frames[0]),
            "from another connection": (other, other_listener_socket, frames[0]),
        }[fault]
        if fault == "replayed":
            listener_socket.sendall(frames[0])
            assert caller.receive().message == Pending()
        elif fault == "reflected":
            # Both directions are then at their second frame.
            caller.send_message(Pending())
            listener.receive()
        writer.sendall(data)
        with pytest.raises(TransferError, match="cannot be decrypted"):
            reader.receive()


def test_a_version_mismatch_is_reported_on_both_sides(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, V1_TOKEN)
    secret = Secret.from_settings(TransferSettings())
    with pytest.raises(TransferError, match=V1_REFUSAL):
        secret.open_engine_token(V1_ENGINE_TOKEN, "tcp")
    with sockets() as (caller_socket, listener_socket):
        listener_socket.sendall(V1_CHALLENGE)
        with pytest.raises(TransferError, match=V1_REFUSAL):
            Connection(caller_socket, secret, 10).handshake(FINGERPRINT)
    with sockets() as (caller_socket, listener_socket):
        caller_socket.sendall(V1_CHALLENGE)
        with pytest.raises(TransferError, match=V1_REFUSAL):
            Connection(listener_socket, secret, 10).accept_handshake()
        # Version 1 reads 30 bytes, and refuses by the number that follows the magic.
        header = caller_socket.recv(30, socket.MSG_WAITALL)
        assert (len(header), header[:6]) == (30, b"PITN\2\0")


def test_a_version_1_entry_has_another_name_and_is_never_read(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, V1_TOKEN)
    secret = Secret.from_settings(TransferSettings())
    hashes = secret.token_chain([1, 2], 256, b"").hashes
    ((name,),) = EntryNames.for_model(secret, FINGERPRINT).entry_names(hashes, 0, [[0]], UNSHARDED)
    assert name.key != V1_NAME
    with pytest.raises(TransferError, match=V1_REFUSAL):
        wire.decode(V1_NAME, V1_ENTRY)


@full
def test_a_version_1_entry_in_a_store_is_a_miss(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, V1_TOKEN)
    with transport_setup("datasystem") as setup:
        settings = TransferSettings(**setup.extra)
        secret = Secret.from_settings(settings)
        chain, names = (
            secret.token_chain([1, 2], 256, b""),
            EntryNames.for_model(secret, FINGERPRINT),
        )
        store = TieredStore(transport_class("datasystem").open_stores(settings, "", False))
        with closing(StoreLookup(store, names, DIRECTORY, StoreGeometry([0], 256))) as lookup:
            store.put({EntryName(V1_NAME): V1_ENTRY})
            assert lookup.find(chain, 0).num_tokens == 0
            ((name,),) = names.entry_names(chain.hashes, 0, [[0]], UNSHARDED)
            store.put({name: b"any"})
            assert lookup.find(chain, 0).num_tokens == 2
            store.discard([name])
            assert lookup.find(chain, 0).num_tokens == 0
