"""Checks `--kv-transfer-config`, and points it at `PitonConnector`."""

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

_OURS, _SEVERAL = "PitonConnector", "MultiConnector"
# Each with the transport that it stands for.
CONNECTOR_TRANSPORTS = MappingProxyType(
    {
        _OURS: None,
        "MooncakeConnector": "mooncake",
        "MooncakeConnectorV1": "mooncake",
        "MooncakeLayerwiseConnector": "mooncake",
        "DLLMDsConnector": "datasystem",
    }
)


def register_connector() -> None:
    if _OURS not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(_OURS, f"{__package__}.connector", _OURS)


def uses_kv_transfer(config: VllmConfig) -> bool:
    given = config.kv_transfer_config
    return bool(given and given.kv_connector and draft_kind_of(config) is not DraftKind.EXTRACTION)


def is_kv_producer(config: VllmConfig) -> bool:
    """Return whether this engine sends its KV cache to other servers."""
    transfer = config.kv_transfer_config
    return bool(transfer and uses_kv_transfer(config) and transfer.is_kv_producer)


def configure_kv_transfer(config: VllmConfig) -> None:
    if not (given := config.kv_transfer_config) or not uses_kv_transfer(config):
        return
    register_connector()
    if given.kv_connector != _SEVERAL:
        _adopt(config, vars(given))
        return
    parts = given.kv_connector_extra_config.get("connectors")
    if not parts or not isinstance(parts, list) or not all(isinstance(p, dict) for p in parts):
        raise StartupError(f"{_SEVERAL} needs a list of objects as its `connectors`.")
    stores = [_adopt(config, part).has_store for part in parts]
    if stores.count(False) > 1:
        raise StartupError(f"{_SEVERAL} can have only one connector whose transport is no store.")
    # A store comes into play for what no prefill server offers.
    parts[:] = [part for _, part in sorted(zip(stores, parts, strict=True), key=lambda x: x[0])]
    for part in parts[1:]:
        part["kv_connector_extra_config"][SECONDARY] = True


def _adopt(config: VllmConfig, given: dict[str, Any]) -> TransferSettings:
    name, extra = str(given.get("kv_connector")), given.get("kv_connector_extra_config") or {}
    if not isinstance(extra, dict):
        raise StartupError(f"kv_connector_extra_config is {extra!r}. Set it to an object.")
    extra = dict(extra)
    if name not in CONNECTOR_TRANSPORTS:
        raise StartupError(
            f"Piton does not support the connector {name!r}, which would not know its cache's "
            f"layout. Use one of {', '.join(CONNECTOR_TRANSPORTS)}, alone or in a {_SEVERAL}."
        )
    if unknown := given.keys() - {each.name for each in fields(KVTransferConfig)}:
        raise StartupError(f"A connector has no setting {min(unknown)!r}.")
    if (role := given.get("kv_role")) not in ("kv_producer", "kv_consumer", "kv_both"):
        raise StartupError(f"kv_role is {role!r}. Set it to kv_producer, kv_consumer or kv_both.")
    if (meant := CONNECTOR_TRANSPORTS[name]) and extra.setdefault("transport", meant) != meant:
        raise StartupError(f"{name} stands for the transport {meant}, not {extra['transport']!r}.")
    settings = parse_transfer_settings(extra)
    _require_own_sizes(config, role, settings)
    require_token(settings)
    transport_class(settings.transport)
    given.update(kv_connector=_OURS, kv_connector_module_path=None, kv_connector_extra_config=extra)
    return settings


def _require_own_sizes(config: VllmConfig, role: str, settings: TransferSettings) -> None:
    """Those of the other side need no setting: its ranks tell them."""
    sizes = config.parallel_config
    own = {
        "tp_size": sizes.tensor_parallel_size,
        "dp_size": sizes.data_parallel_size,
        "pp_size": sizes.pipeline_parallel_size,
    }
    sides = {"kv_producer": ["prefill"], "kv_consumer": ["decode"]}.get(role, ["prefill", "decode"])
    misfits = [
        next(
            (f"{side}.{key} is {stated}, but this server's is {own[key]}"
             for key, stated in getattr(settings, side) if stated not in (None, own[key])),
            None,
        )
        for side in sides
    ]  # fmt: skip
    if all(misfits):
        raise StartupError(
            f"In kv_connector_extra_config, {misfits[0]}. Correct it, or leave it out."
        )
