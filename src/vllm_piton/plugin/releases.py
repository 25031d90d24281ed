"""The vLLM releases that Piton runs on."""

from importlib import metadata

from vllm_piton.errors import StartupError

SUPPORTED = "0.35.0"


def _installed() -> str:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return "none"


def has_supported_vllm() -> bool:
    return _installed().partition("+")[0].partition(".post")[0] == SUPPORTED


def require_supported_vllm() -> None:
    if not has_supported_vllm():
        raise StartupError(
            f"Piton needs vLLM {SUPPORTED}, but {_installed()} is installed. Run "
            f"`pip install vllm=={SUPPORTED}`, or set PITON_DEVICE=off to do without Piton."
        )
