"""Validates `--kv-transfer-config`, and maps the KV connector's aliases to `PitonConnector`."""

from dataclasses import fields
from types import MappingProxyType
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from vllm_piton.errors import StartupError
from vllm_piton.kv_transfer.auth import require_token
from vllm_piton.kv_transfer.settings import SECONDARY, TransferSettings, parse_transfer_settings
from vllm_piton.kv_transfer.transport import transport_class
from vllm_piton.plugin.config.spec_methods import DraftKind, draft_kind_of

_PITON, _MULTI = "PitonConnector", "MultiConnector"
# Each accepted value of `kv_connector`, with the transport that it implies.
CONNECTOR_TRANSPORTS = MappingProxyType(
    {
        _PITON: None,
        "MooncakeConnector": "mooncake",
        "MooncakeConnectorV1": "mooncake",
        "MooncakeLayerwiseConnector": "mooncake",
        "DLLMDsConnector": "datasystem",
    }
)


def register_connector() -> None:
    """Register `PitonConnector` with vLLM's connector factory, unless that is already done."""
    if _PITON not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(_PITON, f"{__package__}.connector", _PITON)


def uses_kv_transfer(config: VllmConfig) -> bool:
    """Return whether the engine has a KV connector, other than the one for hidden states."""
    transfer = config.kv_transfer_config
    return bool(
        transfer and transfer.kv_connector and draft_kind_of(config) is not DraftKind.EXTRACTION
    )


def is_kv_producer(config: VllmConfig) -> bool:
    """Return whether this engine sends its KV cache to other servers."""
    transfer = config.kv_transfer_config
    return bool(transfer and uses_kv_transfer(config) and transfer.is_kv_producer)


def configure_kv_transfer(config: VllmConfig) -> None:
    """Validate `kv_transfer_config`, and rewrite each connector in it to a `PitonConnector`.

    Raises StartupError for an unsupported connector, a wrong setting or a missing transfer token.
    """
    if not (transfer := config.kv_transfer_config) or not uses_kv_transfer(config):
        return
    register_connector()
    if transfer.kv_connector != _MULTI:
        _configure_connector(config, vars(transfer))
        return
    parts = transfer.kv_connector_extra_config.get("connectors")
    if not parts or not isinstance(parts, list) or not all(isinstance(p, dict) for p in parts):
        raise StartupError(f"{_MULTI} needs a list of objects as its `connectors`.")
    is_store = [_configure_connector(config, part).has_store for part in parts]
    if is_store.count(False) > 1:
        raise StartupError(
            f"{_MULTI} can have only one connector whose transport is not datasystem. Remove the "
            "others."
        )
    # Stores go last, so that they are used only for what no producer sends.
    parts[:] = [part for _, part in sorted(zip(is_store, parts, strict=True), key=lambda x: x[0])]
    for part in parts[1:]:
        part["kv_connector_extra_config"][SECONDARY] = True


def _configure_connector(config: VllmConfig, values: dict[str, Any]) -> TransferSettings:
    """Validate one connector's `KVTransferConfig` fields, and rewrite them in place."""
    name, extra = str(values.get("kv_connector")), values.get("kv_connector_extra_config") or {}
    if not isinstance(extra, dict):
        raise StartupError(f"kv_connector_extra_config is {extra!r}. Set it to an object.")
    extra = dict(extra)
    if name not in CONNECTOR_TRANSPORTS:
        raise StartupError(
            f"Piton does not support the connector {name!r}, which does not know Piton's KV cache "
            f"layout. Use one of {', '.join(CONNECTOR_TRANSPORTS)}, alone or in a {_MULTI}."
        )
    if unknown := values.keys() - {field.name for field in fields(KVTransferConfig)}:
        raise StartupError(f"A connector in --kv-transfer-config has no setting {min(unknown)!r}.")
    if (role := values.get("kv_role")) not in ("kv_producer", "kv_consumer", "kv_both"):
        raise StartupError(f"kv_role is {role!r}. Set it to kv_producer, kv_consumer or kv_both.")
    implied = CONNECTOR_TRANSPORTS[name]
    if implied and extra.setdefault("transport", implied) != implied:
        raise StartupError(
            f"{name} stands for the transport {implied}, not {extra['transport']!r}. Leave "
            "transport out, or use PitonConnector."
        )
    settings = parse_transfer_settings(extra)
    _check_parallel_sizes(config, role, settings)
    require_token(settings)
    transport_class(settings.transport)
    values.update(
        kv_connector=_PITON, kv_connector_module_path=None, kv_connector_extra_config=extra
    )
    return settings


def _check_parallel_sizes(config: VllmConfig, role: str, settings: TransferSettings) -> None:
    """Check the sizes stated for this server's side. The other side's come in the handshake."""
    parallel = config.parallel_config
    actual = {
        "tp_size": parallel.tensor_parallel_size,
        "dp_size": parallel.data_parallel_size,
        "pp_size": parallel.pipeline_parallel_size,
    }
    sides = {"kv_producer": ["prefill"], "kv_consumer": ["decode"]}.get(role, ["prefill", "decode"])
    mismatches = [
        next(
            (f"{side}.{key} is {stated}, but this server's is {actual[key]}"
             for key, stated in getattr(settings, side) if stated not in (None, actual[key])),
            None,
        )
        for side in sides
    ]  # fmt: skip
    if all(mismatches):
        raise StartupError(
            f"In kv_connector_extra_config, {mismatches[0]}. Correct it, or leave it out."
        )
