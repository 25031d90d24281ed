"""`piton --version`, and the versions of installed packages."""

from importlib import metadata


def installed_version(distribution: str) -> str:
    """Return a package's version without importing it, or "not installed"."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def version_line() -> str:
    """Return Piton's version, with those of vLLM and torch."""
    piton, vllm, torch = map(installed_version, ("vllm-piton", "vllm", "torch"))
    return f"piton {piton} (vllm {vllm}, torch {torch})"
