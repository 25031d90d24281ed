"""The environment variables under which vLLM would not load Piton."""

import os
from collections.abc import Iterator


def reasons_vllm_skips_piton() -> Iterator[str]:
    """Yield a message for each such variable, with the way out."""
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        yield "VLLM_TARGET_DEVICE=cpu makes vLLM skip every platform plugin. Unset it."
    if "piton" not in os.environ.get("VLLM_PLUGINS", "piton").split(","):
        yield "VLLM_PLUGINS leaves Piton out. Add 'piton' to it, or unset it."
