"""Shortens the exit of an engine's process, which vLLM kills if it takes too long.

This module can go once vLLM does on every platform what it does on ROCm.
"""

import atexit
import gc
import multiprocessing


def skip_last_collections() -> None:
    """Have Python skip its garbage collections at exit, if vLLM has started this process."""
    if multiprocessing.current_process().name.startswith(("EngineCore", "VllmWorker")):
        atexit.register(gc.freeze)
