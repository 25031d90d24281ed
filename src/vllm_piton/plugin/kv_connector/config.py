"""Validates `--kv-transfer-config`, and maps the KV connector's aliases to `PitonConnector`."""

import os
from dataclasses import fields
from types import MappingProxyType
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from vllm_piton.errors import Obstacles, StartupError, collecting
from vllm_piton.kv_transfer.auth import TOKEN_VARIABLE, require_token
from vllm_piton.kv_transfer.settings import (
    CACHE_ONLY,
    TransferSettings,
    read_transfer_settings,
)
from vllm_piton.kv_transfer.transport import transport_class
from vllm_piton.migration.entry import Outcome
from vllm_piton.migration.translate import suggestion, translate
from vllm_piton.migration.vllm_ascend import CONNECTOR_SETTINGS, CONNECTORS, POOL
from vllm_piton.plugin.config.spec_methods import DraftKind, draft_kind_of
from vllm_piton.plugin.kv_connector.pool_config import (
    address_variable,
    complete_pool_settings,
    has_token,
    pool_transport,
)

PITON_CONNECTOR, MULTI_CONNECTOR = "PitonConnector", "MultiConnector"
# Each accepted value of `kv_connector`, with the transport that it implies.
CONNECTOR_TRANSPORTS = MappingProxyType(
    {PITON_CONNECTOR: None} | {x.name: x.target for x in CONNECTORS if x.target}
)
_IGNORED = MappingProxyType({x.name: x.note for x in CONNECTORS if x.outcome is Outcome.NO_EFFECT})
_EXTRA = "kv_connector_extra_config"


def register_connector() -> None:
    """Register `PitonConnector` with vLLM's connector factory, unless that is already done."""
    if PITON_CONNECTOR not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(
            PITON_CONNECTOR, f"{__package__}.connector", PITON_CONNECTOR
        )


def uses_kv_transfer(config: VllmConfig) -> bool:
    """Return whether the engine has a KV connector, other than the one for hidden states."""
    transfer = config.kv_transfer_config
    return bool(
        transfer and transfer.kv_connector and draft_kind_of(config) is not DraftKind.EXTRACTION
    )


def is_kv_producer(config: VllmConfig) -> bool:
    """Return whether this engine sends its KV cache to decode servers, not only to a cache."""
    transfer = config.kv_transfer_config
    if not transfer or not uses_kv_transfer(config):
        return False
    first = parts_of(transfer)[0].get("kv_connector_extra_config") or {}
    return transfer.is_kv_producer and CACHE_ONLY not in first


def exports_kv_cache(config: VllmConfig) -> bool:
    """Return whether this engine's KV cache goes to other servers, or to a store."""
    transfer = config.kv_transfer_config
    parts = parts_of(transfer) if transfer and uses_kv_transfer(config) else []
    return any(part["kv_role"] != "kv_consumer" for part in parts)


def parts_of(transfer: KVTransferConfig) -> list[dict[str, Any]]:
    """Return the fields of each connector: the only one, or those of a `MultiConnector`."""
    if transfer.kv_connector != MULTI_CONNECTOR:
        return [vars(transfer)]
    parts = transfer.kv_connector_extra_config.get("connectors")
    if not parts or not isinstance(parts, list) or not all(isinstance(p, dict) for p in parts):
        raise StartupError(f"{MULTI_CONNECTOR} needs a list of objects as its `connectors`.")
    return parts


def remove_ignored_connectors(config: VllmConfig) -> list[str]:
    """Remove the connectors that only cache and that Piton lacks, and return a note for each."""
    if not (transfer := config.kv_transfer_config):
        return []
    parts = parts_of(transfer)
    notes = list(map(_why_ignored, parts))
    parts[:] = (part for part, note in zip(parts, notes, strict=True) if not note)
    if not parts:
        config.kv_transfer_config = None
    return list(filter(None, notes))


def _why_ignored(part: dict[str, Any]) -> str | None:
    name, extra = str(part.get("kv_connector")), part.get("kv_connector_extra_config") or {}
    is_pool = CONNECTOR_TRANSPORTS.get(name) == POOL and isinstance(extra, dict)
    if is_pool and not pool_transport(extra):
        return f"{name} has no effect with the backend memcache. Piton has mooncake and yuanrong."
    return _IGNORED.get(name)


def configure_kv_transfer(config: VllmConfig, notes: list[str]) -> None:
    """Validate `kv_transfer_config`, and rewrite each connector in it to a `PitonConnector`.

    What has no effect is added to `notes`. Raises StartupError with each unsupported connector,
    wrong setting and missing transfer token.
    """
    if not (transfer := config.kv_transfer_config) or not uses_kv_transfer(config):
        return
    register_connector()
    parts, is_store, reasons = parts_of(transfer), [], list[str]()
    for part in parts:
        with collecting(reasons):
            is_store.append(_configure_connector(config, part, notes).has_store)
    if reasons:
        raise Obstacles(reasons)
    if is_store.count(False) > 1:
        raise StartupError(
            f"{MULTI_CONNECTOR} can have only one connector that is not a store. Remove the others."
        )
    # Stores go last, so that they are used only for what no producer sends.
    ranks = [(x, CACHE_ONLY in part[_EXTRA]) for x, part in zip(is_store, parts, strict=True)]
    parts[:] = [part for _, part in sorted(zip(ranks, parts, strict=True), key=lambda x: x[0])]
    for part in parts[1:]:
        part[_EXTRA][CACHE_ONLY] = True


def _configure_connector(
    config: VllmConfig, values: dict[str, Any], notes: list[str]
) -> TransferSettings:
    """Validate one connector's `KVTransferConfig` fields, and rewrite them in place."""
    name, extra = str(values.get("kv_connector")), values.get("kv_connector_extra_config") or {}
    if not isinstance(extra, dict):
        raise StartupError(f"kv_connector_extra_config is {extra!r}. Set it to an object.")
    extra = dict(extra)
    if name not in CONNECTOR_TRANSPORTS:
        raise StartupError(
            f"Piton does not support the connector {name!r}, which does not know Piton's KV cache "
            f"layout.{suggestion(name, CONNECTOR_TRANSPORTS)} Use one of "
            f"{', '.join(CONNECTOR_TRANSPORTS)}, alone or in a {MULTI_CONNECTOR}."
        )
    if unknown := values.keys() - {field.name for field in fields(KVTransferConfig)}:
        raise StartupError(f"A connector in --kv-transfer-config has no setting {min(unknown)!r}.")
    if (role := values.get("kv_role")) not in ("kv_producer", "kv_consumer", "kv_both"):
        raise StartupError(f"kv_role is {role!r}. Set it to kv_producer, kv_consumer or kv_both.")
    implied = CONNECTOR_TRANSPORTS[name]
    if is_pool := implied == POOL or extra.get("transport") == POOL:
        implied = implied and pool_transport(extra)
        extra.pop("backend", None)
        if _take_consumer_is_to_put(extra) and role == "kv_consumer":
            values["kv_role"] = "kv_both"
    if implied and extra.setdefault("transport", implied) != implied:
        raise StartupError(
            f"{name} stands for the transport {implied}, not {extra['transport']!r}. Leave "
            "transport out, or use PitonConnector."
        )
    if implied == "mooncake":
        notes += _take_host_from_environment(extra)
    if is_pool:
        notes += complete_pool_settings(extra)
    settings, given = read_transfer_settings(extra)
    notes += given.notes
    with collecting(given.problems):
        _check_parallel_sizes(config, role, settings)
    with collecting(given.problems):
        require_token(settings)
    with collecting(given.problems):
        transport_class(settings.transport)
    if given.problems:
        raise Obstacles(given.problems)
    if is_pool or CACHE_ONLY in extra:
        given.values[CACHE_ONLY] = True
    values.update(
        kv_connector=PITON_CONNECTOR,
        kv_connector_module_path=None,
        kv_connector_extra_config=given.values,
    )
    return settings


def _take_consumer_is_to_put(extra: dict[str, Any]) -> bool:
    key = "consumer_is_to_put"
    value = translate({key: extra.pop(key, False)}, CONNECTOR_SETTINGS).values[key]
    if not isinstance(value, bool):
        raise StartupError(f"In {_EXTRA}, {key} is {value!r}. Set it to true or false.")
    return value


def _take_host_from_environment(extra: dict[str, Any]) -> list[str]:
    """Default `host` to the address that vllm-ascend would use, if a token protects it."""
    name = address_variable()
    if not name or "host" in extra or os.environ[name] == TransferSettings().host:
        return []
    if has_token(extra):
        extra["host"] = os.environ[name]
        return []
    return [
        f"KV transfer reaches only this host. To use the address in {name}, give all servers the "
        f"same secret in {TOKEN_VARIABLE}."
    ]


def _check_parallel_sizes(config: VllmConfig, role: str, settings: TransferSettings) -> None:
    """Check the sizes stated for this server's side. The other side's come in the handshake."""
    parallel = config.parallel_config
    actual = {
        "tp_size": parallel.tensor_parallel_size,
        "dp_size": parallel.data_parallel_size,
        "pp_size": parallel.pipeline_parallel_size,
    }
    # A dense model's DP ranks may be servers of their own.
    if not config.model_config.is_moe and parallel.data_parallel_size == 1:
        del actual["dp_size"]
    sides = {"kv_producer": ["prefill"], "kv_consumer": ["decode"]}.get(role, ["prefill", "decode"])
    mismatches = [
        next(
            (f"{side}.{key} is {stated}, but this server's is {actual[key]}"
             for key, stated in getattr(settings, side)
             if stated not in (None, actual.get(key, stated))),
            None,
        )
        for side in sides
    ]  # fmt: skip
    if all(mismatches):
        raise StartupError(
            f"In kv_connector_extra_config, {mismatches[0]}. Correct it, or leave it out."
        )
