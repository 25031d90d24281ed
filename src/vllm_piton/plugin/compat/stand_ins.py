"""Folders under `VLLM_CACHE_ROOT` that stand in for a model which vLLM cannot open as it is."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from vllm import envs

from vllm_piton.errors import StartupError


def stand_in_folder(kind: str, contents: object, write: Callable[[Path], None]) -> str:
    """Return a folder that `write` has filled, at this start or at an earlier one.

    It is named by its versioned `kind` and by `contents`, which must decide all that `write` does.
    So it is never stale, and several servers can share it.
    """
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    folder = Path(envs.VLLM_CACHE_ROOT, "piton", f"{kind}-{digest}")
    if folder.is_dir():
        return str(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as staging:
            write(Path(staging))
            with suppress(OSError):  # Another server has made it meanwhile.
                Path(staging).rename(folder)
    except OSError as error:
        raise StartupError(
            f"Piton cannot write this model's config to {folder.parent} ({error}). Set "
            "VLLM_CACHE_ROOT to a folder that it may write to."
        ) from None
    return str(folder)
