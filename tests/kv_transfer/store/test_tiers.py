"""The store in host memory, and a `TieredStore` of it and a disk."""

import os
import signal
from contextlib import closing

import pytest

from vllm_piton.errors import TransferError
from vllm_piton.kv_transfer.store.disk import DiskStore
from vllm_piton.kv_transfer.store.interface import EntryName
from vllm_piton.kv_transfer.store.memory import MemoryStore, new_memory_folder
from vllm_piton.kv_transfer.store.tiers import TieredStore

A, B, C = (EntryName(bytes([index] * 32)) for index in range(3))
LIMIT = 1 << 20


def memory_store(parent):
    return MemoryStore(parent / new_memory_folder().name, LIMIT)


def test_a_memory_store_lasts_until_its_last_user_closes_it(tmp_path):
    folder = tmp_path / new_memory_folder().name
    scheduler, rank = MemoryStore(folder, LIMIT), MemoryStore(folder, LIMIT)
    rank.put({A: b"a"})
    rank.close()
    memory_store(tmp_path).close()
    assert scheduler.get([A]) == [b"a"]
    assert folder.stat().st_mode & 0o777 == 0o700
    scheduler.close()
    assert not list(tmp_path.iterdir())


def test_the_memory_of_a_killed_server_is_freed_by_the_next(tmp_path):
    if not (pid := os.fork()):
        memory_store(tmp_path).put({A: b"a"})
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)
    (left_over,) = tmp_path.iterdir()
    (unrelated := tmp_path / "piton-kv-v1").mkdir()
    with closing(memory_store(tmp_path)):
        assert not left_over.exists() and unrelated.exists()


def test_an_entry_is_written_to_all_tiers_and_read_from_the_first_that_has_it(tmp_path):
    memory, disk = memory_store(tmp_path), DiskStore(tmp_path, LIMIT)
    with closing(TieredStore({"memory": memory, "disk": disk})) as store:
        disk.put({B: b"bb"})
        store.put({A: b"a"})
        assert store.exist([A, B, C]) == [True, True, False]
        assert store.get([A, B, C]) == [b"a", b"bb", None]
        store.put({B: b"bb"})
        assert store.take_traffic() == {
            ("memory", "written_bytes"): 3,
            ("disk", "written_bytes"): 1,
            ("memory", "read_bytes"): 1,
            ("disk", "read_bytes"): 2,
        }
        store.discard([A])
        assert store.exist_by_tier([A, B]) == [[False, True]] * 2


def test_a_tier_that_fails_leaves_the_other_working(tmp_path):
    (tmp_path / "file").touch()
    broken = DiskStore(tmp_path / "file", LIMIT)
    with closing(TieredStore({"memory": memory_store(tmp_path), "disk": broken})) as store:
        store.put({A: b"a"})
        assert (store.exist([A, B]), store.get([A, B])) == ([True, False], [b"a", None])
    with pytest.raises(TransferError, match=r"the store in '.*/file' fails"):
        TieredStore({"disk": broken}).exist([A])
