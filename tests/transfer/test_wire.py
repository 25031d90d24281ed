"""Frames, tokens and routes, without an engine."""

import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_piton.errors import StartupError, TransferError
from vllm_piton.transfer import wire
from vllm_piton.transfer.messages import Card, Holding, Parcel, Slice
from vllm_piton.transfer.routing import routes, whole_model
from vllm_piton.transfer.settings import TransferSettings
from vllm_piton.transfer.trust import TOKEN_VARIABLE, Secret

KEY, PARCEL = bytes(range(32)), Parcel(Slice(3, 0, 1, 32, 34), [(0, 1, 1)])
FRAME = wire.encode(KEY, wire.Frame(PARCEL, b"keys and values"))


def test_version_1_stays_as_it_is():
    assert FRAME.hex() == (
        "5049544e0100240000000f0000004fed334fbefb09ee71dc7676748dadfc"
        "83a474797065a650617263656ca470617274950300012022a673686172647391930001016b6579732061"
        "6e642076616c756573"
    )
    assert wire.decode(KEY, FRAME) == (PARCEL, b"keys and values")


def test_any_changed_byte_and_any_other_key_are_noticed():
    for at in range(len(FRAME)):
        for spoiled in (FRAME[:at] + bytes([FRAME[at] ^ 1]) + FRAME[at + 1 :], FRAME[:at]):
            with pytest.raises(TransferError):
                wire.decode(KEY, spoiled)
    with pytest.raises(TransferError, match="checksum"):
        wire.decode(bytes(32), FRAME)


def test_another_version_and_a_large_frame_are_refused_by_their_head():
    with pytest.raises(TransferError, match="has wire version 2, and this one 1"):
        wire.size_of(wire.HEAD.pack(b"PITN", 2, 0, 0, b""))
    with pytest.raises(TransferError, match="over the limit of 4194304"):
        wire.size_of(wire.HEAD.pack(b"PITN", 1, 0, 4 << 20, b""))


@given(st.binary(max_size=60))
def test_a_malformed_message_is_an_error_even_with_the_right_checksum(body):
    head = wire.HEAD.pack(b"PITN", 1, len(body), 0, wire.digest(KEY, body, b"")[:16])
    with pytest.raises(TransferError, match="malformed"):
        wire.decode(KEY, head + body)


@pytest.fixture
def no_token(monkeypatch, tmp_path):
    monkeypatch.delenv(TOKEN_VARIABLE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


def test_on_loopback_one_users_servers_share_a_private_token(no_token, tmp_path, monkeypatch):
    first = Secret.of(TransferSettings())
    assert first == Secret.of(TransferSettings(host="localhost"))
    (file,) = (tmp_path / "vllm-piton").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))
    assert first != Secret.of(TransferSettings())


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "10.0.0.7", "prefill-3"])
def test_any_other_host_needs_a_token(no_token, host):
    with pytest.raises(StartupError, match="so it needs a token"):
        Secret.of(TransferSettings(host=host))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_reads_like_the_variable(monkeypatch, tmp_path, encoding):
    monkeypatch.setenv(TOKEN_VARIABLE, token := "sixteen or more letters")
    (file := tmp_path / "token").write_text(f"{token}\r\n", encoding)
    assert Secret.of(TransferSettings(token_file=str(file))) == Secret.of(TransferSettings())
    file.write_text("short", encoding)
    with pytest.raises(StartupError, match="16 characters"):
        Secret.of(TransferSettings(token_file=str(file)))


def test_a_card_of_another_transport_is_refused_by_name():
    card = Secret(KEY).signed(Card("mooncake", ("127.0.0.1", 1)))
    with pytest.raises(TransferError, match="transport is mooncake, and this one's tcp"):
        Secret(KEY).verified(card, "tcp")


def test_a_digest_follows_from_all_earlier_tokens_and_the_salt():
    def digests(tokens, salt=b""):
        return Secret(KEY).prefix_digests(tokens, 2, salt)

    assert digests([1, 2, 3, 4, 5])[:2] == digests([1, 2, 3, 4])
    others = digests([9, 2, 3, 4]) + digests([1, 2, 3, 4], b"salt")
    assert set(others).isdisjoint(digests([1, 2, 3, 4]))


@given(st.sampled_from([1, 2, 4, 8]), st.integers(1, 2), st.integers(1, 3), st.integers(0, 9))
def test_each_shard_of_each_head_has_one_sender(tensor, stages, shards, turn):
    ranks = [
        Holding((shard, shards, 1), dict.fromkeys(range(stage, 3, stages), heads))
        for stage in range(stages)
        for shard in range(shards)
        for heads in ((r * 4 // tensor, (r * 4 + 3) // tensor) for r in range(tensor))
    ]
    sent = []
    for rank, parts in routes(whole_model(ranks, 7), ranks, turn).items():
        for part in parts:
            assert ranks[rank].heads[part.layer] == (part.first_head, part.last_head)
            sent += [(part.layer, head, ranks[rank].shard[0]) for head in part.heads]
    assert sorted(sent) == [(n, h, s) for n in range(3) for h in range(4) for s in range(shards)]
