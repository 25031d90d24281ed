"""KV transfer's frames, transfer tokens, engine tokens and routing, without an engine."""

import base64
import hashlib
import stat

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.faults import encrypt_frame
from vllm_piton.errors import StartupError, TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.auth import TOKEN_VARIABLE, Secret
from vllm_piton.kv_transfer.messages import EngineToken, KVChunk, KVSlice, RankInfo
from vllm_piton.kv_transfer.routing import full_model_slices, route_slices
from vllm_piton.kv_transfer.settings import TransferSettings

KEY, CHUNK = bytes(range(32)), KVChunk(KVSlice(3, 0, 1, 32, 34), [(0, 1, 1)])
FRAME = wire.encode(KEY, wire.Frame(CHUNK, b"keys and values"))


def test_a_recorded_version_2_frame_still_decodes():
    stored = bytes.fromhex(
        "5049544e0200340000001f000000b118686c6f839ae500e88439f6c6fc0aa34e9c108b2bee93ac57bd2c"
        "aa5162a76e330a8577431a85939805be197a61e52e14fa99e2eba77c09f197fb73467b4906d907750cfb"
        "4bf2420f73fc4a844bfdfe66739af98fe30ebaea6a4085a27729bc654b"
    )
    assert wire.decode(KEY, stored) == wire.decode(KEY, FRAME) == (CHUNK, b"keys and values")
    message = msgspec.msgpack.encode(CHUNK)
    assert encrypt_frame(KEY, message, b"keys and values", salt=FRAME[14:30]) == FRAME


def test_a_transfer_token_gives_the_same_key_in_every_release(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, token := "sixteen or more letters")
    scrypt_params = {"n": 1 << 15, "r": 8, "p": 1, "maxmem": 64 << 20, "dklen": 32}
    expected = hashlib.scrypt(token.encode(), salt=b"vllm-piton transfer token", **scrypt_params)
    assert Secret.from_settings(TransferSettings()).key == expected


def test_no_two_parts_or_frames_share_a_key_stream():
    message = msgspec.msgpack.encode(CHUNK)
    frames = [wire.encode(KEY, wire.Frame(CHUNK, message)) for _ in range(100)]
    starts = wire.HEADER.size, wire.HEADER.size + len(message) + 16
    assert len({frame[offset : offset + 16] for frame in frames for offset in starts}) == 200


def test_a_sealed_engine_token_is_deterministic_and_hides_its_address():
    tokens = [
        Secret(KEY).seal_engine_token(EngineToken("tcp", ("10.1.2.3", port))) for port in (1, 1, 2)
    ]
    first, again, other = map(base64.urlsafe_b64decode, tokens)
    assert first == again and first[14:30] != other[14:30]
    assert b"10.1.2.3" not in first


def test_any_changed_byte_and_any_other_key_are_noticed():
    for offset in range(len(FRAME)):
        for corrupted in (
            FRAME[:offset] + bytes([FRAME[offset] ^ 1]) + FRAME[offset + 1 :],
            FRAME[:offset],
        ):
            with pytest.raises(TransferError):
                wire.decode(KEY, corrupted)
    with pytest.raises(TransferError, match="cannot be decrypted"):
        wire.decode(bytes(32), FRAME)


def test_another_version_and_an_oversized_frame_are_refused_by_their_header():
    with pytest.raises(TransferError, match="has wire version 3, and this one 2"):
        wire.frame_size(wire.HEADER.pack(b"PITN", 3, 0, 0, b""))
    with pytest.raises(TransferError, match="over the limit of 4194304"):
        wire.frame_size(wire.HEADER.pack(b"PITN", 2, 0, 4 << 20, b""))


@given(st.binary(max_size=60))
def test_a_malformed_message_is_an_error_even_with_the_right_key(body):
    with pytest.raises(TransferError, match="malformed"):
        wire.decode(KEY, encrypt_frame(KEY, body))


@pytest.fixture
def no_token(monkeypatch, tmp_path):
    monkeypatch.delenv(TOKEN_VARIABLE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


@pytest.mark.parametrize("transport", ["tcp", "datasystem"])
def test_on_loopback_one_users_servers_share_a_private_token(
    no_token, tmp_path, monkeypatch, transport
):
    first = Secret.from_settings(TransferSettings(transport=transport))
    assert first == Secret.from_settings(
        TransferSettings(transport=transport, host="localhost", store="[::1]:1")
    )
    (file,) = (tmp_path / "vllm-piton").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))
    assert first != Secret.from_settings(TransferSettings(transport=transport))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "10.0.0.7", "prefill-3"])
def test_any_other_host_needs_a_token(no_token, host):
    with pytest.raises(StartupError, match="so it needs a token"):
        Secret.from_settings(TransferSettings(host=host))


def test_a_store_on_another_host_needs_a_token(no_token):
    with pytest.raises(StartupError, match=r"store is 'store-3:31501', .* so it needs a token"):
        Secret.from_settings(TransferSettings(transport="datasystem", store="store-3:31501"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_reads_like_the_variable(monkeypatch, tmp_path, encoding):
    monkeypatch.setenv(TOKEN_VARIABLE, token := "sixteen or more letters")
    (file := tmp_path / "token").write_text(f"{token}\r\n", encoding)
    assert Secret.from_settings(TransferSettings(token_file=str(file))) == Secret.from_settings(
        TransferSettings()
    )
    file.write_text("short", encoding)
    with pytest.raises(StartupError, match="16 characters"):
        Secret.from_settings(TransferSettings(token_file=str(file)))


def test_an_engine_token_of_another_transport_is_refused_by_name():
    engine_token = Secret(KEY).seal_engine_token(EngineToken("mooncake", ("127.0.0.1", 1)))
    with pytest.raises(TransferError, match="transport is mooncake, and this one's tcp"):
        Secret(KEY).open_engine_token(engine_token, "tcp")


def test_a_prefix_hash_covers_all_earlier_tokens_and_the_salt():
    def hashes(tokens, salt=b""):
        return Secret(KEY).token_chain(tokens, 2, salt).hashes

    assert hashes([1, 2, 3, 4, 5])[:2] == hashes([1, 2, 3, 4])
    others = hashes([9, 2, 3, 4]) + hashes([1, 2, 3, 4], b"salt")
    assert set(others).isdisjoint(hashes([1, 2, 3, 4]))


@given(st.sampled_from([1, 2, 4, 8]), st.integers(1, 2), st.integers(1, 3), st.integers(0, 9))
def test_each_shard_of_each_kv_head_has_exactly_one_sender(
    tp_size, pp_size, num_shards, replica_index
):
    ranks = [
        RankInfo((shard, num_shards, 1), dict.fromkeys(range(pp_rank, 3, pp_size), heads))
        for pp_rank in range(pp_size)
        for shard in range(num_shards)
        for heads in ((r * 4 // tp_size, (r * 4 + 3) // tp_size) for r in range(tp_size))
    ]
    sent = []
    for rank, parts in route_slices(full_model_slices(ranks, 7), ranks, replica_index).items():
        for part in parts:
            assert ranks[rank].heads[part.layer] == (part.first_head, part.last_head)
            sent += [(part.layer, head, ranks[rank].shard[0]) for head in part.heads]
    assert sorted(sent) == [
        (n, h, s) for n in range(3) for h in range(4) for s in range(num_shards)
    ]
