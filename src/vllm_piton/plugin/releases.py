"""The vLLM releases that Piton runs on."""

from importlib import metadata

from vllm_piton.errors import StartupError

SUPPORTED = "0.35.0"


def require_supported_vllm() -> None:
    try:
        installed = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        installed = "none"
    if installed.partition("+")[0].partition(".post")[0] != SUPPORTED:
        raise StartupError(
            f"Piton needs vLLM {SUPPORTED}, but {installed} is installed. Run "
            f"`pip install vllm=={SUPPORTED}`, or set PITON_DEVICE=off to do without Piton."
        )
