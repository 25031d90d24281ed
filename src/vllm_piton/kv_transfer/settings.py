"""The KV connector's settings, which users pass as `kv_connector_extra_config`."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from vllm_piton.migration.translate import Translation, translate
from vllm_piton.migration.vllm_ascend import CONNECTOR_SETTINGS
from vllm_piton.settings import SettingsModel, parse_model, validated

Seconds = Annotated[float, Field(ge=1, le=3600)]
Size = Annotated[int, Field(ge=1)]
# Not a user's setting. In a MultiConnector it marks the connectors that must ignore a request's
# `kv_transfer_params`, because the first one acts on them.
SECONDARY = "_secondary"
_FLAG = "kv_connector_extra_config"


class ParallelSizes(SettingsModel):
    """The parallel sizes stated for one side. A server only checks those of its own side."""

    tp_size: Size | None = None
    dp_size: Size | None = None
    pp_size: Size | None = None


class TransferSettings(SettingsModel):
    """The keys of `PitonConnector`'s config. docs/guides/pd-disaggregation.md explains each."""

    transport: Literal["tcp", "mooncake", "datasystem"] = "tcp"
    host: str = "127.0.0.1"
    token_file: str | None = None
    timeout: Seconds = 10
    lease: Seconds = 30

    store: str = Field(default="127.0.0.1:31501", pattern=r"^\S+:\d{1,5}$")
    lifetime: int = Field(default=600, ge=1, le=10**7)
    ascend_local_comm_res_path: str | None = None

    prefill: ParallelSizes = ParallelSizes()
    decode: ParallelSizes = ParallelSizes()

    @property
    def has_store(self) -> bool:
        """True if the KV cache passes through a shared store, not from server to server."""
        return self.transport == "datasystem"

    @property
    def store_address(self) -> tuple[str, int]:
        """The host and port in `store`, without the brackets of an IPv6 address."""
        host, _, port = self.store.rpartition(":")
        return host.strip("[]"), int(port)


def read_transfer_settings(extra: Mapping[str, object]) -> tuple[TransferSettings, Translation]:
    """Return the valid settings of a user's `kv_connector_extra_config`, and what else is in it."""
    given = translate({key: x for key, x in extra.items() if key != SECONDARY}, CONNECTOR_SETTINGS)
    return validated(TransferSettings, given, _FLAG, CONNECTOR_SETTINGS), given


def parse_transfer_settings(extra_config: dict[str, object]) -> TransferSettings:
    """Parse `kv_connector_extra_config`. Raises StartupError for an unknown key or a bad value."""
    values = {key: value for key, value in extra_config.items() if key != SECONDARY}
    return parse_model(TransferSettings, values, _FLAG)
