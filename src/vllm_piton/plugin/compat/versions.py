"""Detects the installed vLLM release. See docs/internals/upgrading.md."""

import os
from importlib import import_module, metadata

from packaging.version import InvalidVersion, Version

from vllm_piton.errors import StartupError

OLDER, NEWER = TESTED = Version("0.35.0"), Version("0.36.0")
VERSION_ENV_VAR = "VLLM_VERSION"
# Newest first: a release, and a module and name that no earlier release has.
_RELEASE_MARKERS = (
    (NEWER, "vllm.config", "ModelShareConfig"),
    (OLDER, "vllm.v1.kv_cache_interface", "KVCacheLayerConfig"),
)


def _reported_version() -> tuple[Version, bool]:
    """Return vLLM's version, and whether to trust it: a dev build's comes from any earlier tag."""
    if override := os.environ.get(VERSION_ENV_VAR, "").strip():
        try:
            return Version(override), True
        except InvalidVersion:
            raise StartupError(
                f"{VERSION_ENV_VAR} is {override!r}. Set it to a release such as {NEWER}, or "
                "unset it."
            ) from None
    try:
        installed = Version(metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        return Version("0.dev0"), False
    return installed, not installed.is_prerelease


def _module_has(module: str, name: str) -> bool:
    try:
        return hasattr(import_module(module), name)
    except ImportError:
        return False


def vllm_release() -> Version:
    """Return the tested release that Piton treats the installed vLLM as.

    Raises `StartupError` if the installed vLLM is older than every tested release.
    """
    version, is_trusted = _reported_version()
    if is_trusted:
        matches = [x for x in reversed(TESTED) if x.release[:2] <= version.release[:2]]
    else:
        matches = [x for x, module, name in _RELEASE_MARKERS if _module_has(module, name)]
    if not matches:
        raise StartupError(
            f"Piton needs vLLM {OLDER} or {NEWER}, but this is {version}. Run "
            f"`pip install vllm=={NEWER}`, or set PITON_DEVICE=off to do without Piton."
        )
    return matches[0]


def require_supported_vllm() -> None:
    """Raise `StartupError` if the installed vLLM is too old for Piton."""
    vllm_release()


def has_supported_vllm() -> bool:
    """Return whether the installed vLLM is new enough for Piton."""
    try:
        vllm_release()
    except StartupError:
        return False
    return True


def warning_if_untested() -> str | None:
    """Return a warning for the log if the installed vLLM is not a tested release, else None."""
    version, is_trusted = _reported_version()
    if is_trusted and Version(version.base_version) in TESTED:
        return None
    return (
        f"Piton has not been tested with vLLM {version}, and treats it as {vllm_release()}. If "
        f"that fails, run `pip install vllm=={NEWER}`. {VERSION_ENV_VAR} overrides the choice."
    )


def vllm_rejects_lora_with_eplb() -> bool:
    """Return whether the installed vLLM refuses an engine that has both LoRA and EPLB."""
    return vllm_release() >= Version("0.36.0")
