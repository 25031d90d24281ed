"""Imports torch_npu, or reports which of torch, CANN and the driver is wrong. Opens no NPU."""

import ctypes
import os
import sys
from importlib import metadata

import torch

from vllm_piton.errors import StartupError

CANN = "9.1"
_CPU_FALLBACK = "Or set PITON_DEVICE=cpu to serve on the CPU."
_DRIVER_LIBRARIES = ("libascend_hal", "libdrvdsmi", "libc_sec")


def _series(version: str) -> list[str]:
    return version.split(".")[:2]


def _preload_hccl() -> None:
    """Load the library at HCCL_SO_PATH first, so that torch_npu links to it and not the default."""
    if not (path := os.environ.get("HCCL_SO_PATH")):
        return
    is_late = "torch_npu" in sys.modules
    try:
        ctypes.CDLL(path, mode=os.RTLD_NOLOAD if is_late else os.RTLD_GLOBAL)
    except OSError as error:
        if is_late:
            raise StartupError(
                "torch has loaded torch-npu with another HCCL than HCCL_SO_PATH names. Set "
                "TORCH_DEVICE_BACKEND_AUTOLOAD=0, so that Piton loads both."
            ) from None
        raise StartupError(f"HCCL_SO_PATH does not load ({error}). Correct or unset it.") from None


def _cause(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    if any(library in text for library in _DRIVER_LIBRARIES):
        return (
            f"The Ascend driver's libraries are missing ({text}). Install the driver, or mount "
            "/usr/local/Ascend/driver into the container and add it to LD_LIBRARY_PATH."
        )
    if "undefined symbol" in text:
        return f"torch-npu does not match this CANN ({text}). Install CANN {CANN} or newer."
    return f"CANN is missing or not set up ({text}). Install CANN {CANN} and source its set_env.sh."


def load_torch_npu() -> None:
    """Import torch_npu, or raise StartupError with the cause and the fix."""
    try:
        installed = metadata.version("torch-npu")
    except metadata.PackageNotFoundError:
        raise StartupError(
            "This host has an Ascend NPU or PITON_DEVICE asks for one, but torch-npu is not "
            f"installed. Install vllm-piton with its extra, [ascend]. {_CPU_FALLBACK}"
        ) from None
    if _series(installed) != _series(torch.__version__):
        raise StartupError(
            f"torch-npu {installed} does not match torch {torch.__version__}. Install vllm-piton "
            f"with its extra, [ascend], which brings the release that does. {_CPU_FALLBACK}"
        )
    # Importing torch-npu into a CUDA or ROCm build of torch aborts the process.
    if torch.version.cuda or torch.version.hip:
        raise StartupError(
            f"torch {torch.__version__} is built for a GPU, and torch-npu needs the CPU build of "
            f"that release. Install it as docs/guides/ascend.md shows. {_CPU_FALLBACK}"
        )
    _preload_hccl()
    try:
        import torch_npu  # noqa: F401
    # torch_npu raises a bare Exception.
    except Exception as error:
        raise StartupError(f"{_cause(error)} {_CPU_FALLBACK}") from error


def open_error(error: Exception) -> StartupError:
    """Return the StartupError for an `error` that CANN raised while initializing the NPU."""
    return StartupError(
        f"The NPU does not open. Most often its driver and firmware do not match CANN {CANN}, or "
        f"another container holds the NPU: see `npu-smi info`. {_CPU_FALLBACK} CANN said: {error}"
    )
