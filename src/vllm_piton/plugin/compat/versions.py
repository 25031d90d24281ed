"""Tells which release of vLLM is installed."""

import os
from importlib import import_module, metadata

from packaging.version import InvalidVersion, Version

from vllm_piton.errors import StartupError

OLDER, NEWER = TESTED = Version("0.35.0"), Version("0.36.0")
VERSION_ENV_VAR = "VLLM_VERSION"
# Newest first, each with a name that it was the first to have.
_RELEASE_MARKERS = (
    (NEWER, "vllm.config", "ModelShareConfig"),
    (OLDER, "vllm.v1.kv_cache_interface", "KVCacheLayerConfig"),
)


def _stated() -> tuple[Version, bool]:
    """Also whether the number can be trusted. A development build's comes from any earlier tag."""
    if given := os.environ.get(VERSION_ENV_VAR, "").strip():
        try:
            return Version(given), True
        except InvalidVersion:
            raise StartupError(
                f"{VERSION_ENV_VAR} is {given!r}. Set it to a release such as {NEWER}, or unset it."
            ) from None
    try:
        installed = Version(metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        return Version("0.dev0"), False
    return installed, not installed.is_prerelease


def _has(module: str, name: str) -> bool:
    try:
        return hasattr(import_module(module), name)
    except ImportError:
        return False


def vllm_release() -> Version:
    """The tested release that the installed one is taken for."""
    stated, is_trusted = _stated()
    if is_trusted:
        fitting = [each for each in reversed(TESTED) if each.release[:2] <= stated.release[:2]]
    else:
        fitting = [each for each, module, name in _RELEASE_MARKERS if _has(module, name)]
    if not fitting:
        raise StartupError(
            f"Piton needs vLLM {OLDER} or {NEWER}, but this is {stated}. Run "
            f"`pip install vllm=={NEWER}`, or set PITON_DEVICE=off to do without Piton."
        )
    return fitting[0]


def require_supported_vllm() -> None:
    vllm_release()


def has_supported_vllm() -> bool:
    try:
        vllm_release()
    except StartupError:
        return False
    return True


def warning_if_untested() -> str | None:
    stated, is_trusted = _stated()
    if is_trusted and Version(stated.base_version) in TESTED:
        return None
    return (
        f"Piton has not been tested with vLLM {stated}, and tries it as {vllm_release()}. If that "
        f"fails, run `pip install vllm=={NEWER}`. {VERSION_ENV_VAR} overrides the choice."
    )
