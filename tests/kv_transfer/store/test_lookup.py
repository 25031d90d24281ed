"""`StoreLookup` finds the longest prefix that every layer can go on from."""

import time
from contextlib import closing
from threading import Event

import pytest

from vllm_piton.kv_transfer.auth import Secret
from vllm_piton.kv_transfer.messages import UNSHARDED, Directory, Fingerprint, RankInfo
from vllm_piton.kv_transfer.store.disk import DiskStore
from vllm_piton.kv_transfer.store.interface import EntryNames
from vllm_piton.kv_transfer.store.lookup import StoredPrefix, StoreGeometry, StoreLookup
from vllm_piton.kv_transfer.store.tiers import TieredStore

SECRET, FINGERPRINT, SEGMENT = Secret(bytes(32)), Fingerprint("m", "d", "l"), 64
NAMES = EntryNames.for_model(SECRET, FINGERPRINT)
DIRECTORY = Directory(FINGERPRINT, [RankInfo(UNSHARDED, {0: (0, 1), 1: (0, 1)})])
FULL, SLIDING = StoreGeometry([0, 0], SEGMENT), StoreGeometry([70, 0], SEGMENT)
SSM = StoreGeometry([1, 0], SEGMENT, state_interval=96)


def chain(num_tokens):
    return SECRET.token_chain(range(num_tokens), SEGMENT, b"")


def put(store, num_tokens, without=()):
    """Store a prefix in two layers of two heads. Layer 0's second head lacks some segments."""
    names = (
        NAMES.entry_names([prefix_hash], layer, [[head]], UNSHARDED)[0][0]
        for index, prefix_hash in enumerate(chain(num_tokens).hashes)
        for layer in (0, 1)
        for head in (0, 1)
        if (layer, head) != (0, 1) or index not in without
    )
    store.put(dict.fromkeys(names, b"kv"))


@pytest.mark.parametrize(
    ("geometry", "stored", "asked", "num_cached", "expected"),
    [
        (FULL, {}, 200, 0, 0),
        (FULL, {200: ()}, 200, 0, 200),
        (FULL, {200: ()}, 199, 0, 192),
        (FULL, {200: (), 224: ()}, 300, 0, 224),
        (FULL, {48: ()}, 300, 0, 48),
        (FULL, {224: (3,)}, 300, 0, 192),
        (FULL, {224: (1,)}, 300, 0, 64),
        (FULL, {224: (1,)}, 300, 128, 224),
        (FULL, {224: ()}, 300, 192, 224),
        (SLIDING, {201: (0, 1)}, 300, 0, 201),
        (SLIDING, {197: (0, 1)}, 300, 0, 0),
        (SLIDING, {201: (2,)}, 300, 0, 128),
        (SSM, {96: (0,), 288: (0, 1, 2, 3)}, 300, 0, 288),
        (SSM, {96: (0,), 288: (0, 1, 2, 3)}, 280, 0, 96),
        (SSM, {288: (0, 1, 2, 3)}, 280, 0, 0),
    ],
)
def test_the_longest_usable_prefix(tmp_path, geometry, stored, asked, num_cached, expected):
    store = DiskStore(tmp_path, 1 << 20)
    for num_tokens, without in stored.items():
        put(store, num_tokens, without)
    with closing(StoreLookup(TieredStore({"disk": store}), NAMES, DIRECTORY, geometry)) as lookup:
        assert lookup.find(chain(asked), num_cached).num_tokens == expected


def test_entries_with_all_of_a_ranks_heads_are_found_with_the_same_tp_size(tmp_path):
    store, geometry = DiskStore(tmp_path, 1 << 20), StoreGeometry([0], SEGMENT, joins_heads=True)

    def found(*heads_by_rank):
        directory = Directory(FINGERPRINT, [RankInfo(UNSHARDED, {0: x}) for x in heads_by_rank])
        with closing(StoreLookup(TieredStore({"disk": store}), NAMES, directory, geometry)) as x:
            return x.find(chain(100), 0).num_tokens

    for heads, expected in ((range(2), 0), (range(2, 4), 100)):
        names = NAMES.entry_names(chain(100).hashes, 0, [heads], UNSHARDED)
        store.put({name: b"kv" for (name,) in names})
        assert [found((0, 1), (2, 3)), found((0, 3))] == [expected, 0]


def test_a_prefix_is_in_place_only_if_the_fastest_tier_has_all_of_it(tmp_path):
    tiers = {name: DiskStore(tmp_path / name, 1 << 20) for name in ("memory", "disk")}
    with closing(StoreLookup(TieredStore(tiers), NAMES, DIRECTORY, FULL)) as lookup:
        for tier in ("disk", "memory"):
            put(tiers["memory"], 64)
            put(tiers[tier], 100)
            assert lookup.find(chain(100), 0) == (100, UNSHARDED, tier, tier == "memory")


def test_an_image_counts_only_from_its_position_on():
    one, other = (SECRET.token_chain(range(200), SEGMENT, b"", [(100, x)]) for x in "ab")
    assert one.hashes_of(100) == other.hashes_of(100) == chain(100).hashes
    assert not {one.last_hash(101), *one.hashes[1:]} & {other.last_hash(101), *other.hashes}


def result_of(poll):
    while (found := poll()) is None:
        time.sleep(0.01)
    return found.num_tokens


def test_while_the_store_hangs_later_lookups_miss_at_once(tmp_path):
    class HangingStore(DiskStore):
        def exist(self, names):
            is_back.wait()
            return super().exist(names)

    store, is_back = HangingStore(tmp_path, 1 << 20), Event()
    put(store, 100)
    with closing(StoreLookup(TieredStore({"disk": store}), NAMES, DIRECTORY, FULL)) as lookup:
        try:
            assert result_of(lookup.start(chain(100), 0)) == 0
            assert lookup.start(chain(100), 0)() == StoredPrefix()
        finally:
            is_back.set()
        assert any(time.sleep(0.01) or result_of(lookup.start(chain(100), 0)) for _ in range(999))
