"""The logger of the plugin."""

from vllm.logger import init_logger

# A child of vLLM's logger, so that vLLM's handlers and VLLM_LOGGING_LEVEL apply.
logger = init_logger("vllm.piton")
