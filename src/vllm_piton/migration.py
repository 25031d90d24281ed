"""vllm-ascend's settings and environment variables. docs/guides/migration.md maps each."""

import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from vllm_piton.errors import StartupError

# Each with the reason.
IGNORED_SETTINGS = MappingProxyType(
    {
        "xlite_graph_config": "Piton has one graph mode, which is on by default",
        "refresh": "each engine reads its own settings",
    }
)
# Each with the setting that it stands for, unless that is given.
SETTING_BY_ENV_VAR = MappingProxyType(
    {
        "VLLM_ASCEND_ENABLE_NZ": "weight_nz_mode",
        "VLLM_ASCEND_ENABLE_FLASHCOMM1": "enable_flashcomm1",
    }
)


def _from_variables() -> dict[str, int]:
    given = {
        name: value for name in SETTING_BY_ENV_VAR if (value := os.environ.get(name, "").strip())
    }
    for name, value in given.items():
        if not value.isdecimal() or len(value) > 9:
            raise StartupError(f"{name} is {value!r}. Set it to a number, or unset it.")
    numbers = {SETTING_BY_ENV_VAR[name]: int(value) for name, value in given.items()}
    return {key: bool(n) if key.startswith("enable_") else n for key, n in numbers.items()}


def origin_of(key: str, given: Mapping[str, Any]) -> str:
    """What set it, for a message."""
    names = (
        name for name, setting in SETTING_BY_ENV_VAR.items() if setting == key and key not in given
    )
    return next(names, "--additional-config")


def to_piton_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Piton's own settings, of those given and those that variables stand for."""
    settings = {**_from_variables(), **given}
    return {key: value for key, value in settings.items() if key not in IGNORED_SETTINGS}


def no_effect_notes(given: Mapping[str, Any]) -> list[str]:
    return [f"{key} has no effect: {why}." for key, why in IGNORED_SETTINGS.items() if key in given]
