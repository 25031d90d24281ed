"""Turns `kv_store_dir` and `--kv-offloading-size` into a KV connector, beside any of the user's."""

import os
import shutil
from dataclasses import fields, replace
from importlib.metadata import version
from itertools import filterfalse
from pathlib import Path
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig

from vllm_piton.errors import StartupError
from vllm_piton.kv_transfer.auth import require_token
from vllm_piton.kv_transfer.settings import CACHE_ONLY, LOCAL, parse_transfer_settings
from vllm_piton.kv_transfer.store.disk import FOLDER_NAME
from vllm_piton.kv_transfer.store.memory import SHARED_MEMORY, new_memory_folder
from vllm_piton.plugin.kv_connector.config import (
    MULTI_CONNECTOR,
    PITON_CONNECTOR,
    parts_of,
    register_connector,
)
from vllm_piton.settings import Settings
from vllm_piton.source import digest_of, source_files

# How long a slow disk may keep the blocks of a request that has ended.
_LEASE_SECONDS = 5


def take_offloading_size(config: VllmConfig) -> None:
    """Move `--kv-offloading-size` to the settings. vLLM would put in its own connector for it."""
    cache = config.cache_config
    if cache.kv_offloading_size and isinstance(config.additional_config, dict):
        size = {"kv_offloading_size": cache.kv_offloading_size}
        config.additional_config = config.additional_config | size
    cache.kv_offloading_size = None


def check_local_store(config: VllmConfig, settings: Settings, is_this_host: bool) -> None:
    """Raise StartupError if a local store can never work. This creates nothing."""
    if not (tiers := _tiers(config, settings)):
        return
    require_token(parse_transfer_settings(_extra_config(tiers, release="")))
    if is_this_host and "memory" in tiers:
        _check_shared_memory(tiers["memory"]["max_bytes"])
    if is_this_host and "disk" in tiers:
        _check_folder(Path(tiers["disk"]["folder"]))


def _check_shared_memory(max_bytes: int) -> None:
    size = shutil.disk_usage(SHARED_MEMORY).total if SHARED_MEMORY.is_dir() else 0
    if max_bytes > size:
        raise StartupError(
            f"--kv-offloading-size needs {max_bytes / 2**30:g} GiB in {SHARED_MEMORY}, which has "
            f"{size / 2**30:.3g} GiB. Lower it, or enlarge that, as with Docker's --shm-size."
        )


def _check_folder(folder: Path) -> None:
    root = folder / FOLDER_NAME
    nearest = next(path for path in (root, *root.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise StartupError(f"kv_store_dir needs a folder, but {str(nearest)!r} is not one.")
    if nearest == root and (root.is_symlink() or root.stat().st_uid != os.geteuid()):
        raise StartupError(
            f"{str(root)!r} is a link, or belongs to another user. A KV store is private to its "
            "owner, so choose another kv_store_dir."
        )


def add_local_store(config: VllmConfig, settings: Settings) -> None:
    """Add the connector for any stores on this host, after that of P/D and before a pool's."""
    if not (tiers := _tiers(config, settings)):
        return
    register_connector()
    release = f"{version('vllm')} {version('vllm-piton')} {digest_of(source_files())}"
    # It loads too. But a consumer's role would make vLLM accept image embeddings from any client.
    local: dict[str, Any] = {
        "kv_connector": PITON_CONNECTOR,
        "kv_role": "kv_producer",
        "kv_connector_extra_config": _extra_config(tiers, release),
    }
    if not (transfer := config.kv_transfer_config) or not transfer.kv_connector:
        config.kv_transfer_config = KVTransferConfig(**local, kv_load_failure_policy="recompute")
        return
    parts: list[dict[str, Any]] = (
        transfer.kv_connector_extra_config["connectors"]
        if transfer.kv_connector == MULTI_CONNECTOR
        else [{field.name: getattr(transfer, field.name) for field in fields(transfer)}]
    )
    at = sum(CACHE_ONLY not in part["kv_connector_extra_config"] for part in parts)
    extra = {"connectors": [*parts[:at], local, *parts[at:]]}
    config.kv_transfer_config = replace(
        transfer, kv_connector=MULTI_CONNECTOR, kv_connector_extra_config=extra
    )


def remove_local_store(config: VllmConfig) -> None:
    """Undo `add_local_store`, for a config that vLLM validates again."""
    if not (transfer := config.kv_transfer_config):
        return
    extra = transfer.kv_connector_extra_config
    if LOCAL in extra:
        config.kv_transfer_config = None
    elif transfer.kv_connector == MULTI_CONNECTOR and any(map(_is_local, parts_of(transfer))):
        extra = {"connectors": list(filterfalse(_is_local, parts_of(transfer)))}
        config.kv_transfer_config = replace(transfer, kv_connector_extra_config=extra)


def _is_local(part: dict[str, Any]) -> bool:
    return isinstance(extra := part.get("kv_connector_extra_config"), dict) and LOCAL in extra


def _tiers(config: VllmConfig, settings: Settings) -> dict[str, dict[str, Any]]:
    """Return the fields of each `LocalTier`."""
    tiers: dict[str, tuple[Path, float]] = {}
    if gib := settings.kv_offloading_size:
        # vLLM's size is for one engine. The DP engines of a host pool theirs, and so their hits.
        num_engines = max(config.parallel_config.data_parallel_size_local, 1)
        tiers["memory"] = new_memory_folder(), gib * num_engines
    if folder := settings.kv_store_dir:
        # `Path.expanduser` raises for a name such as `~kv`.
        tiers["disk"] = Path(os.path.expanduser(folder)), settings.kv_store_gib  # noqa: PTH111
    return {
        name: {"folder": str(path.absolute()), "max_bytes": int(size * 2**30)}
        for name, (path, size) in tiers.items()
    }


def _extra_config(tiers: dict[str, dict[str, Any]], release: str) -> dict[str, Any]:
    return {"lease": _LEASE_SECONDS, LOCAL: {"tiers": tiers, "release": release}, CACHE_ONLY: True}
