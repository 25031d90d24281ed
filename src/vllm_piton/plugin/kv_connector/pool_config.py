"""Completes the settings of a KV pool from the files and variables that vllm-ascend reads."""

import json
import os
import re
from pathlib import Path
from typing import Any

from vllm_piton.errors import StartupError
from vllm_piton.kv_transfer.auth import TOKEN_VARIABLE, is_loopback
from vllm_piton.kv_transfer.settings import host_of

_FILE_VARIABLE = "MOONCAKE_CONFIG_PATH"
# By a setting of the connector, its key in that file, and the variable that overrides the file.
_SOURCES = (
    ("store", "master_server_address", "MOONCAKE_MASTER"),
    ("global_segment_size", "global_segment_size", "MOONCAKE_GLOBAL_SEGMENT_SIZE"),
    ("metadata_server", "metadata_server", ""),
    ("protocol", "protocol", ""),
    ("device_name", "device_name", ""),
)
_SIZE, _UNITS = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*([kmgt]?)(?:i?b)?\s*", re.IGNORECASE), "kmgt"


def address_variable() -> str | None:
    """Return the variable in which a launch line of vllm-ascend gives this server's address."""
    return next(filter(os.environ.get, ("VLLM_HOST_IP", "HCCL_IF_IP")), None)


def has_token(extra: dict[str, Any]) -> bool:
    """Return whether the user has given a transfer token, which other hosts can share."""
    return bool(os.environ.get(TOKEN_VARIABLE) or extra.get("token_file"))


def pool_transport(extra: dict[str, Any]) -> str | None:
    """Return the transport for the `backend` of a pool's connector, or None if Piton lacks it."""
    backends = {"mooncake": "mooncake_store", "yuanrong": "datasystem", "memcache": None}
    if (backend := str(extra.get("backend", "mooncake")).lower()) not in backends:
        raise StartupError(
            f"In kv_connector_extra_config, backend is {extra['backend']!r}. Set it to mooncake "
            "or yuanrong."
        )
    return backends[backend]


def complete_pool_settings(extra: dict[str, Any]) -> list[str]:
    """Add to a pool's `kv_connector_extra_config` what the environment says, and return notes."""
    if extra["transport"] == "datasystem":
        if address := os.environ.get("DS_WORKER_ADDR"):
            extra.setdefault("store", address)
        return []
    values = _read_mooncake_file()
    for setting, key, variable in _SOURCES:
        if (value := os.environ.get(variable) or values.get(key)) is not None:
            extra.setdefault(setting, value)
    extra.setdefault("store", "127.0.0.1:50051")
    if match := _SIZE.fullmatch(str(extra.get("global_segment_size"))):
        power = _UNITS.index(match[2].lower()) + 1 if match[2] else 0
        extra["global_segment_size"] = int(float(match[1]) * 1024**power)
    unused = sorted(values.keys() - {key for _, key, _ in _SOURCES})
    notes = [f"{key!r} in {_FILE_VARIABLE} has no effect." for key in unused]
    if extra.get("protocol") == "ascend":
        extra["protocol"] = "tcp"
        notes.append("The KV pool uses the protocol tcp, since its entries are in host memory.")
    return notes + _reach_other_hosts(extra)


def _read_mooncake_file() -> dict[str, Any]:
    if not (path := os.environ.get(_FILE_VARIABLE)):
        return {}
    try:
        values = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(
            f"{_FILE_VARIABLE} names {path!r}, which cannot be read as JSON ({error})."
        ) from None
    if not isinstance(values, dict):
        raise StartupError(f"{_FILE_VARIABLE} names {path!r}, which must hold a JSON object.")
    return values


def _reach_other_hosts(extra: dict[str, Any]) -> list[str]:
    """Let the clients of a master that is not on loopback reach this server's part of the pool."""
    if is_loopback(host_of(str(extra["store"]))):
        return []
    extra.setdefault("host", os.environ[name] if (name := address_variable()) else "0.0.0.0")
    if has_token(extra):
        return []
    return [
        "Only this host's servers can read its entries in the KV pool. To share them, give all "
        f"servers the same secret in {TOKEN_VARIABLE}."
    ]
