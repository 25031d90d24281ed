"""Where the weight cache is."""

import os
from pathlib import Path

from vllm import envs

from vllm_piton.plugin.loader.weight_cache.folder import CacheFolder


def cache_folder() -> CacheFolder:
    """Return the folder that `PITON_WEIGHT_CACHE_DIR` names, or else the one in vLLM's cache."""
    named = os.environ.get("PITON_WEIGHT_CACHE_DIR")
    default = Path(envs.VLLM_CACHE_ROOT, "piton", "weights")
    return CacheFolder(Path(named).expanduser() if named else default)
