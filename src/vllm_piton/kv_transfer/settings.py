"""The settings that users pass as `kv_connector_extra_config`."""

from typing import Annotated, Literal

from pydantic import Field

from vllm_piton.settings import SettingsModel, parse_model

Seconds = Annotated[float, Field(ge=1, le=3600)]
Size = Annotated[int, Field(ge=1)]
# No setting, but a note to a connector in a MultiConnector: another answers `kv_transfer_params`.
SECONDARY = "_secondary"


class Sizes(SettingsModel):
    tp_size: Size | None = None
    dp_size: Size | None = None
    pp_size: Size | None = None


class TransferSettings(SettingsModel):
    transport: Literal["tcp", "mooncake", "datasystem"] = "tcp"
    host: str = "127.0.0.1"
    token_file: str | None = None
    timeout: Seconds = 10
    lease: Seconds = 30

    store: str = Field(default="127.0.0.1:31501", pattern=r"^\S+:\d{1,5}$")
    lifetime: int = Field(default=600, ge=1, le=10**7)
    ascend_local_comm_res_path: str | None = None

    prefill: Sizes = Sizes()
    decode: Sizes = Sizes()

    @property
    def has_store(self) -> bool:
        return self.transport == "datasystem"

    @property
    def store_address(self) -> tuple[str, int]:
        host, _, port = self.store.rpartition(":")
        return host.strip("[]"), int(port)


def parse_transfer_settings(given: dict[str, object]) -> TransferSettings:
    own = {key: value for key, value in given.items() if key != SECONDARY}
    return parse_model(TransferSettings, own, "kv_connector_extra_config")
