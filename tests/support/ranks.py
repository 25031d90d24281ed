"""Runs a function on several gloo ranks without vLLM, one process per rank."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path

from torch import distributed

from tests.support.cluster import clean_processes


def _as_rank(function, rank, size, file):
    store = distributed.FileStore(str(file), size)
    timeout = timedelta(seconds=120)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    result = function(rank)
    distributed.barrier()
    return result


def on_ranks(size, function):
    """Return `function(rank)` for each of `size` ranks."""
    with (
        tempfile.TemporaryDirectory() as folder,
        clean_processes() as context,
        ProcessPoolExecutor(size, context) as pool,
    ):
        runs = [
            pool.submit(_as_rank, function, r, size, Path(folder, "store")) for r in range(size)
        ]
        return [run.result() for run in runs]
