from vllm.logger import init_logger

# Below vLLM's logger, so that its handlers and VLLM_LOGGING_LEVEL apply.
logger = init_logger("vllm.piton")
