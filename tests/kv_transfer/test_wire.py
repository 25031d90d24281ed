"""Frames, tokens and routes, without an engine."""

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
from vllm_piton.kv_transfer.messages import Card, KVSlice, Parcel, RankInfo
from vllm_piton.kv_transfer.routing import full_model_slices, route_slices
from vllm_piton.kv_transfer.settings import TransferSettings

KEY, PARCEL = bytes(range(32)), Parcel(KVSlice(3, 0, 1, 32, 34), [(0, 1, 1)])
FRAME = wire.encode(KEY, wire.Frame(PARCEL, b"keys and values"))


def test_version_2_stays_as_it_is():
    stored = bytes.fromhex(
        "5049544e0200340000001f000000b118686c6f839ae500e88439f6c6fc0aa34e9c108b2bee93ac57bd2c"
        "aa5162a76e330a8577431a85939805be197a61e52e14fa99e2eba77c09f197fb73467b4906d907750cfb"
        "4bf2420f73fc4a844bfdfe66739af98fe30ebaea6a4085a27729bc654b"
    )
    assert wire.decode(KEY, stored) == wire.decode(KEY, FRAME) == (PARCEL, b"keys and values")
    message = msgspec.msgpack.encode(PARCEL)
    assert encrypt_frame(KEY, message, b"keys and values", salt=FRAME[14:30]) == FRAME


def test_a_token_gives_the_same_key_in_every_release(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, token := "sixteen or more letters")
    costs = {"n": 1 << 15, "r": 8, "p": 1, "maxmem": 64 << 20, "dklen": 32}
    expected = hashlib.scrypt(token.encode(), salt=b"vllm-piton transfer token", **costs)
    assert Secret.from_settings(TransferSettings()).key == expected


def test_no_two_parts_or_frames_share_a_key_stream():
    message = msgspec.msgpack.encode(PARCEL)
    frames = [wire.encode(KEY, wire.Frame(PARCEL, message)) for _ in range(100)]
    starts = wire.HEADER.size, wire.HEADER.size + len(message) + 16
    assert len({frame[at : at + 16] for frame in frames for at in starts}) == 200


def test_a_card_is_the_same_each_time_and_hides_its_address():
    cards = [Secret(KEY).seal_engine_token(Card("tcp", ("10.1.2.3", port))) for port in (1, 1, 2)]
    first, again, other = map(base64.urlsafe_b64decode, cards)
    assert first == again and first[14:30] != other[14:30]
    assert b"10.1.2.3" not in first


def test_any_changed_byte_and_any_other_key_are_noticed():
    for at in range(len(FRAME)):
        for spoiled in (FRAME[:at] + bytes([FRAME[at] ^ 1]) + FRAME[at + 1 :], FRAME[:at]):
            with pytest.raises(TransferError):
                wire.decode(KEY, spoiled)
    with pytest.raises(TransferError, match="cannot be decrypted"):
        wire.decode(bytes(32), FRAME)


def test_another_version_and_a_large_frame_are_refused_by_their_head():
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


def test_a_card_of_another_transport_is_refused_by_name():
    card = Secret(KEY).seal_engine_token(Card("mooncake", ("127.0.0.1", 1)))
    with pytest.raises(TransferError, match="transport is mooncake, and this one's tcp"):
        Secret(KEY).open_engine_token(card, "tcp")


def test_a_digest_follows_from_all_earlier_tokens_and_the_salt():
    def digests(tokens, salt=b""):
        return Secret(KEY).prefix_hashes(tokens, 2, salt)

    assert digests([1, 2, 3, 4, 5])[:2] == digests([1, 2, 3, 4])
    others = digests([9, 2, 3, 4]) + digests([1, 2, 3, 4], b"salt")
    assert set(others).isdisjoint(digests([1, 2, 3, 4]))


@given(st.sampled_from([1, 2, 4, 8]), st.integers(1, 2), st.integers(1, 3), st.integers(0, 9))
def test_each_shard_of_each_head_has_one_sender(tensor, stages, shards, turn):
    ranks = [
        RankInfo((shard, shards, 1), dict.fromkeys(range(stage, 3, stages), heads))
        for stage in range(stages)
        for shard in range(shards)
        for heads in ((r * 4 // tensor, (r * 4 + 3) // tensor) for r in range(tensor))
    ]
    sent = []
    for rank, parts in route_slices(full_model_slices(ranks, 7), ranks, turn).items():
        for part in parts:
            assert ranks[rank].heads[part.layer] == (part.first_head, part.last_head)
            sent += [(part.layer, head, ranks[rank].shard[0]) for head in part.heads]
    assert sorted(sent) == [(n, h, s) for n in range(3) for h in range(4) for s in range(shards)]
