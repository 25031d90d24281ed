"""The KV connector's settings, which users pass as `kv_connector_extra_config`."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from vllm_piton.migration.translate import Translation, translate
from vllm_piton.migration.vllm_ascend import CONNECTOR_SETTINGS
from vllm_piton.settings import SettingsModel, parse_model, validated

Seconds = Annotated[float, Field(ge=1, le=3600)]
Size = Annotated[int, Field(ge=1)]
# Not a user's setting. It marks a connector that only caches, and so must ignore a request's
# `kv_transfer_params`: a KV pool, a local store, or any but the first in a MultiConnector.
CACHE_ONLY = "_cache_only"
# Not a user's setting. It has the `LocalSettings` of the connector for this host's stores.
LOCAL = "_local"
STORE_TIERS = "memory", "disk", "mooncake", "datasystem"
_FLAG = "kv_connector_extra_config"


class ParallelSizes(SettingsModel):
    """The parallel sizes stated for one side. A server only checks those of its own side."""

    tp_size: Size | None = None
    dp_size: Size | None = None
    pp_size: Size | None = None


class LocalTier(SettingsModel):
    """Where a store on this host is, and how large it may grow."""

    folder: str
    max_bytes: int


class LocalSettings(SettingsModel):
    """The stores of `--kv-offloading-size` and `kv_store_dir`."""

    # By their names in `STORE_TIERS`, and in that order.
    tiers: dict[str, LocalTier]
    # Names the code that computes the KV cache. A fix to a model must not meet older entries.
    release: str


class TransferSettings(SettingsModel):
    """The keys of `PitonConnector`'s config. docs/guides/pd-disaggregation.md explains each."""

    transport: Literal["tcp", "mooncake", "datasystem", "mooncake_store"] = "tcp"
    host: str = "127.0.0.1"
    token_file: str | None = None
    timeout: Seconds = 10
    lease: Seconds = 30

    store: str = Field(default="127.0.0.1:31501", pattern=r"^\S+:\d{1,5}$")
    lifetime: int = Field(default=600, ge=1, le=10**7)
    ascend_local_comm_res_path: str | None = None

    # For `mooncake_store`, under Mooncake's names. docs/guides/kv-store.md explains them.
    global_segment_size: int = Field(default=1 << 30, ge=0, le=1 << 50)
    metadata_server: str = "P2PHANDSHAKE"
    protocol: str = "tcp"
    device_name: str = ""

    prefill: ParallelSizes = ParallelSizes()
    decode: ParallelSizes = ParallelSizes()

    _local: LocalSettings | None = None
    _is_cache_only: bool = False

    @property
    def is_cache_only(self) -> bool:
        """True if the connector is marked `CACHE_ONLY`."""
        return self._is_cache_only

    @property
    def joins_heads(self) -> bool:
        """True if a store entry has all of a rank's KV heads, which makes a load faster.

        A pool has an entry for each KV head, since its servers may differ in their TP size.
        """
        return self._local is not None

    @property
    def local(self) -> LocalSettings | None:
        """This host's stores, if the connector is for them. Then `transport` has no meaning."""
        return self._local

    @property
    def transport_name(self) -> str:
        """The name of the transport's module."""
        return "local" if self._local else self.transport

    @property
    def has_store(self) -> bool:
        """True if the KV cache passes through a store, not from server to server."""
        return self.transport_name not in ("tcp", "mooncake")

    @property
    def store_address(self) -> tuple[str, int]:
        """The host and port in `store`."""
        return host_of(self.store), int(self.store.rpartition(":")[2])


def host_of(address: str) -> str:
    """Return the host in a `host:port`, without the brackets of an IPv6 address."""
    return address.rpartition(":")[0].strip("[]")


def read_transfer_settings(extra: Mapping[str, object]) -> tuple[TransferSettings, Translation]:
    """Return the valid settings of a user's `kv_connector_extra_config`, and what else is in it."""
    values = {key: value for key, value in extra.items() if key != CACHE_ONLY}
    given = translate(values, CONNECTOR_SETTINGS)
    return validated(TransferSettings, given, _FLAG, CONNECTOR_SETTINGS), given


def parse_transfer_settings(extra_config: dict[str, object]) -> TransferSettings:
    """Parse `kv_connector_extra_config`. Raises StartupError for an unknown key or a bad value."""
    values = {key: value for key, value in extra_config.items() if key not in (CACHE_ONLY, LOCAL)}
    settings = parse_model(TransferSettings, values, _FLAG)
    settings._is_cache_only = CACHE_ONLY in extra_config
    if LOCAL in extra_config:
        settings._local = LocalSettings.model_validate(extra_config[LOCAL])
    return settings
