"""Helpers that inspect a KV store's folder, and mount a small disk. They need no vLLM."""

import os
import subprocess
from contextlib import contextmanager, suppress

import pytest


def packs_in(folder):
    """Return the files with KV cache of the store in `folder`."""
    return sorted(folder.glob("piton-kv-v1/packs/*/*"))


def bytes_on_disk(folder):
    """Return what `du` would, less the journal of a transaction that may be running."""
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in (x for x in folders + files if not x.endswith("-journal")):
            with suppress(FileNotFoundError):
                total += os.lstat(f"{parent}/{name}").st_blocks * 512
    return total


@contextmanager
def small_disk(folder, megabytes):
    """Mount a file system on `folder`, and yield a function that remounts it with an option."""
    if os.geteuid():
        pytest.skip("mounting needs root")
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "x", folder], check=True)
    try:
        yield lambda option: subprocess.run(
            ["mount", "-o", f"remount,{option}", folder], check=True
        )
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
