"""Translates vllm-ascend's settings and environment variables. See docs/guides/migration.md."""

import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from vllm_piton.errors import StartupError

# Keys of `--additional-config` that Piton accepts and ignores, with the reason for each.
IGNORED_SETTINGS = MappingProxyType(
    {
        "xlite_graph_config": "Piton has one graph mode, which is on by default",
        "refresh": "each engine reads its own settings",
    }
)
# A variable gives the value of its setting, unless `--additional-config` has that setting.
SETTING_BY_ENV_VAR = MappingProxyType(
    {
        "VLLM_ASCEND_ENABLE_NZ": "weight_nz_mode",
        "VLLM_ASCEND_ENABLE_FLASHCOMM1": "enable_flashcomm1",
    }
)


def _settings_from_environment() -> dict[str, int]:
    settings: dict[str, int] = {}
    for name, key in SETTING_BY_ENV_VAR.items():
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal() or len(text) > 9:
                raise StartupError(f"{name} is {text!r}. Set it to a number, or unset it.")
            settings[key] = bool(int(text)) if key.startswith("enable_") else int(text)
    return settings


def origin_of(key: str, additional_config: Mapping[str, Any]) -> str:
    """Return the flag or environment variable that set the setting `key`, for an error message."""
    names = (name for name, setting in SETTING_BY_ENV_VAR.items() if setting == key)
    return "--additional-config" if key in additional_config else next(names, "--additional-config")


def to_piton_settings(additional_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `additional_config` without the ignored keys, and with the variables' settings."""
    settings = {**_settings_from_environment(), **additional_config}
    return {key: value for key, value in settings.items() if key not in IGNORED_SETTINGS}


def no_effect_notes(additional_config: Mapping[str, Any]) -> list[str]:
    """Return a log line for each key of `additional_config` that Piton ignores."""
    ignored = ((key, why) for key, why in IGNORED_SETTINGS.items() if key in additional_config)
    return [f"{key} has no effect: {why}." for key, why in ignored]
