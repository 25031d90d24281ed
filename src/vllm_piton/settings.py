"""Piton's own settings, which users pass as `--additional-config`."""

import difflib
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vllm_piton.errors import StartupError


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    cpu_instruction_set: Literal[
        "auto", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable"
    ] = "auto"
    cpu_threads: int | None = Field(default=None, ge=1, le=1024)
    compress_weights: bool | None = None


def parse_settings(given: object) -> Settings:
    if not isinstance(given, Mapping):
        raise StartupError(f"--additional-config must be a JSON object, not {given!r}.")
    known = list(Settings.model_fields)
    for key in given:
        if key not in known:
            (nearest,) = difflib.get_close_matches(str(key), known, n=1, cutoff=0)
            raise StartupError(
                f"--additional-config has no setting {key!r}. Did you mean {nearest!r}? "
                f"The settings are: {', '.join(known)}."
            )
    try:
        return Settings(**given)
    except ValidationError as invalid:
        fault = invalid.errors()[0]
        raise StartupError(
            f"--additional-config sets {fault['loc'][0]} to {fault['input']!r}. {fault['msg']}."
        ) from None
