"""`DiskStore` keeps entries within its limit, and survives damage, kills and a bad disk."""

import errno
import fcntl
import multiprocessing
import os
import random
import shutil
import stat
import subprocess
import time
from functools import partial
from itertools import count

import pytest

from tests.support.disks import bytes_on_disk, packs_in, small_disk
from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.store.disk import DiskStore
from vllm_piton.kv_transfer.store.interface import EntryName

MIB = 1 << 20


def entries(seed, number=4, size=MIB // 4):
    rng = random.Random(seed)
    return {EntryName(rng.randbytes(32), b"segment"): rng.randbytes(size) for _ in range(number)}


def has(store, seed):
    return store.get(list(expected := entries(seed))) == list(expected.values())


def test_entries_outlive_their_store_and_are_written_once(tmp_path):
    first, second = entries(0, 1000, 10), entries(1, 3, 10)
    assert DiskStore(tmp_path, MIB).put(first) == 10_000
    store = DiskStore(tmp_path, MIB)
    assert store.exist([*second, *first]) == [False] * 3 + [True] * 1000
    assert store.get([*second, *first]) == [None] * 3 + [*first.values()]
    assert [store.put(first | second), store.put(second)] == [30, 0]
    assert len(packs_in(tmp_path)) == 2


@pytest.mark.parametrize("is_refused", [False, True])
def test_entries_are_the_same_past_the_page_cache_and_outlive_later_reads(
    tmp_path, monkeypatch, is_refused
):
    def watched(name, call, descriptor, *arguments):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            direct.add(name)
            if is_refused:
                raise OSError(errno.EINVAL, "this file system needs another alignment")
        return call(descriptor, *arguments)

    direct = set()
    for name in ("write", "preadv"):
        monkeypatch.setattr(os, name, partial(watched, name, getattr(os, name)))
    store, packs = DiskStore(tmp_path, 64 * MIB), [entries(x, 7, 10**x + 1) for x in range(7)]
    for pack in packs:
        store.put(pack)
    os.sync()
    for file in packs_in(tmp_path):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    # These begin and end within pages, with gaps between them.
    asked = [dict(item for at, item in enumerate(x.items()) if at % 3) for x in packs * 2]
    assert [store.get(list(x)) for x in asked] == [list(x.values()) for x in asked]
    if subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path]).startswith((b"ext", b"xfs")):
        assert direct == ({"write", "preadv"} if hasattr(os, "RWF_NOWAIT") else {"write"})


def test_a_lack_of_file_descriptors_is_a_failure_and_no_loss(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    (store := DiskStore(tmp_path, 4 * MIB)).put(entries(0))
    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(TransferError, match="Too many open files"):
        has(store, 0)


def test_the_least_recently_used_pack_goes_first_and_of_a_prefix_the_last(tmp_path):
    store = DiskStore(tmp_path, 4 * MIB)
    for seed in range(3):
        store.put(entries(seed))
    store.exist([*entries(0), *entries(1)])
    store.put(entries(3))
    assert [has(store, seed) for seed in range(4)] == [True, True, False, True]
    store.put(entries(4))
    assert [has(store, seed) for seed in range(5)] == [True, False, False, True, True]
    assert 3 * MIB < bytes_on_disk(tmp_path) <= 4 * MIB


def test_the_limit_covers_the_index_and_a_lower_one_shrinks_the_store(tmp_path):
    for limit in (4 * MIB, MIB):
        store = DiskStore(tmp_path, limit)
        for seed in range(60):
            store.put(entries(limit + seed, 500, 30))
        assert limit / 4 < bytes_on_disk(tmp_path) <= limit
    with pytest.raises(TransferError, match="its size limit is too small"):
        store.put(entries(0))


def test_files_are_private_and_the_users_own_are_left_alone(tmp_path):
    (own := tmp_path / "notes").write_text("mine")
    (root := tmp_path / "piton-kv-v1").mkdir(0o755)
    DiskStore(tmp_path, 4 * MIB).put(stored := entries(0))
    modes = {(x.is_dir(), stat.S_IMODE(x.stat().st_mode)) for x in (root, *root.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}
    assert own.read_text() == "mine"
    assert not any(name.key[:8] in (root / "index.sqlite").read_bytes() for name in stored)


def test_a_link_in_place_of_the_folder_is_not_followed(tmp_path):
    (other := tmp_path / "other").mkdir()
    (tmp_path / "piton-kv-v1").symlink_to(other)
    with pytest.raises(TransferError, match="not a folder of this user"):
        DiskStore(tmp_path, 4 * MIB).put(entries(0))
    assert not list(other.iterdir())


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, MIB - 1)])
def test_a_lost_entry_is_missing_and_can_be_written_again(tmp_path, damage):
    (store := DiskStore(tmp_path, 4 * MIB)).put(stored := entries(0))
    damage(*packs_in(tmp_path))
    assert store.get(list(stored))[-1] is None
    store.discard(list(stored)[-1:])
    assert store.put(stored) == MIB
    assert has(store, 0)


@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        lambda index: os.truncate(index, 0),
        lambda index: os.truncate(index, 5000),
        lambda index: index.write_bytes(b"no database" * 1000),
        lambda index: shutil.rmtree(index.parents[1]),
    ],
)
def test_a_damaged_index_starts_an_empty_store(tmp_path, damage):
    (store := DiskStore(tmp_path / "kv", 4 * MIB)).put(entries(0))
    damage(tmp_path / "kv/piton-kv-v1/index.sqlite")
    try:
        store.put(entries(1))
    except TransferError:
        store.put(entries(1))
    assert [has(store, 0), has(store, 1)] == [False, True]
    assert len(packs_in(tmp_path / "kv")) == 1


def test_an_altered_index_raises_nothing_but_a_transfer_error(tmp_path):
    rng, store, stored = random.Random(0), DiskStore(tmp_path, MIB), entries(0, 100, 100)
    index, num_errors = tmp_path / "piton-kv-v1/index.sqlite", 0
    store.put(stored)
    sound = index.read_bytes()
    used = [at for at, byte in enumerate(sound) if byte]
    for _ in range(300):
        altered = bytearray(sound)
        for at in rng.sample(used, 5):
            altered[at] = rng.randrange(256)
        index.write_bytes(altered)
        try:
            store.exist(list(stored)), store.get(list(stored)), store.put(entries(1, 2, 100))
        except TransferError:
            num_errors += 1
    assert 0 < num_errors < 300


def test_a_file_that_a_power_cut_has_left_unindexed_is_deleted(tmp_path):
    (store := DiskStore(tmp_path, 8 * MIB)).put(entries(0, 1, 1))
    (orphan := packs_in(tmp_path)[0].with_name("0" * 16)).touch()
    assert any(store.put(entries(seed, 1, 1)) and not orphan.exists() for seed in range(1, 3000))


def _write_for_ever(folder, first_seed):
    store = DiskStore(folder, 6 * MIB)
    for seed in count(first_seed):
        store.put(entries(seed))


def test_writers_that_share_a_folder_and_are_killed_keep_the_limit_and_whole_entries(tmp_path):
    store, context = DiskStore(tmp_path, 6 * MIB), multiprocessing.get_context("fork")
    for turn in range(8):
        seeds = [2000 * turn, 2000 * turn + 1000]
        before = set(packs_in(tmp_path))
        writers = [context.Process(target=_write_for_ever, args=(tmp_path, x)) for x in seeds]
        for writer in writers:
            writer.start()
        while len(set(packs_in(tmp_path)) - before) < 3 and all(x.is_alive() for x in writers):
            time.sleep(0.003)
        for writer in writers:
            writer.kill()
            writer.join()
            assert writer.exitcode == -9
        assert bytes_on_disk(tmp_path) <= 6 * MIB
        for seed in (first + offset for first in seeds for offset in range(6)):
            assert has(store, seed) or store.get(list(entries(seed))) == [None] * 4
    assert store.put(entries(-1)) == MIB


def test_a_full_disk_evicts_and_a_read_only_one_still_hits(tmp_path):
    with small_disk(tmp_path, 8) as remount:
        store = DiskStore(tmp_path, 100 * MIB)
        for seed in range(12):
            assert store.put(entries(seed)) == MIB
        assert [has(store, 0), has(store, 11)] == [False, True]
        assert shutil.disk_usage(tmp_path).free > 0.04 * 8 * MIB

        (other := tmp_path / "other").write_bytes(bytes(shutil.disk_usage(tmp_path).free))
        assert all(store.exist(list(entries(11))))
        assert store.put(entries(12)) == MIB
        with pytest.raises(TransferError, match="its file system is full"):
            store.put(entries(13, size=2 * MIB))
        other.unlink()

        remount("ro")
        assert all(store.exist(list(entries(12))))
        assert has(store, 12)
        with pytest.raises(TransferError, match=r"(?i)read-?only"):
            store.put(entries(13))
        remount("rw")
        assert store.put(entries(13)) == MIB
