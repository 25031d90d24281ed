"""A KV store in host memory, which lasts as long as one server.

It is a `DiskStore` in shared memory, where the scheduler and all ranks can reach it. Each of them
holds a lock on its folder. A folder without a lock is left over, and any server deletes it.
"""

import fcntl
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from vllm_piton.kv_transfer.store.disk import DiskStore

SHARED_MEMORY, _PREFIX = Path("/dev/shm"), "piton-kv-"
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def new_memory_folder() -> Path:
    """Return the path for one server's `MemoryStore`, which nobody else can guess."""
    return SHARED_MEMORY / f"{_PREFIX}{secrets.token_hex(16)}"


class MemoryStore(DiskStore):
    """A `Store` that is deleted when its last user closes it, or after a kill by the next one."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        super().__init__(folder, max_bytes, is_on_disk=False)
        self._parent = folder.parent
        while (descriptor := _create_and_lock(folder)) is None:
            pass
        self._descriptor: int | None = descriptor
        _delete_unlocked(self._parent)

    def close(self) -> None:
        """Release this process's lock, and delete the store if that was the last."""
        if self._descriptor is not None:
            # Only closing would leave the lock to any process that has been forked since.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
            self._descriptor = None
            _delete_unlocked(self._parent)


def _create_and_lock(folder: Path) -> int | None:
    """Return the locked descriptor, or None if another server has deleted the new folder first."""
    folder.mkdir(0o700, exist_ok=True)
    with suppress(FileNotFoundError):
        descriptor = os.open(folder, _OPEN_FOLDER)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)
    return None


def _delete_unlocked(parent: Path) -> None:
    for folder in parent.glob(_PREFIX + "[0-9a-f]" * 32):
        with suppress(OSError):
            descriptor = os.open(folder, _OPEN_FOLDER)
            try:
                if os.fstat(descriptor).st_uid == os.geteuid():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)
