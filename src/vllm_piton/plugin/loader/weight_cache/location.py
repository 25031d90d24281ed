"""Where the weight cache is."""

import os
from pathlib import Path

from vllm import envs

from vllm_piton.plugin.loader.weight_cache.folder import CacheFolder


def cache_folder() -> CacheFolder:
    """Return the folder that `PITON_WEIGHT_CACHE_DIR` names, or else the one in vLLM's cache."""
    if named := os.environ.get("PITON_WEIGHT_CACHE_DIR"):
        return CacheFolder(Path(named).expanduser())
    return CacheFolder(Path(envs.VLLM_CACHE_ROOT, "piton", "weights"), needs_disk=True)
